"""The run folder's record: what was run, on what, and whether it finished."""

import dataclasses
import hashlib
import json
import platform
import shutil
import subprocess
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from common.errors import UserError, list_problems
from common.files import write_json
from common.flags import CommonFlags, flag_name
from common.records import read_json_object

FORMAT = "plainloop-run"
FORMAT_VERSION = 1
PROJECT = Path(__file__).resolve().parent.parent
LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "peft", "pillow", "numpy")

# A run's own files, as opposed to its model's. They are left behind when the model is loaded.
RUN_FILES = (
    *("run.json", "source", "metrics.jsonl", "curves.png", "checkpoints", "adapter"),
    *("demo", "demo.json", "tensorboard", "wandb"),
)
DEMO_MARK = "demo/.plainloop"


def is_run_folder(folder: Path) -> bool:
    try:
        return read_json_object(folder / "run.json").get("format") == FORMAT
    except UserError:
        return False


def check_save_folder(folder: Path, load: str | None) -> None:
    """Refuse a --save in which we would overwrite something that is not ours. Writes nothing."""
    if load is not None and Path(load).expanduser().resolve() == folder.resolve():
        raise UserError("--save is the same folder as --load. Choose a new one, so that the model is kept.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"--save {folder} is a file. Give a folder.")
    names = [path.name for path in folder.glob("*") if not path.name.startswith(".")]
    if names and not is_run_folder(folder) and not (names == ["demo"] and (folder / DEMO_MARK).exists()):
        raise UserError(f"--save {folder} is not empty and is not a plainloop run. Choose a new folder.")


def make_demo_folder(folder: Path) -> Path:
    """Where --demo puts its model and data, marked so that `check_save_folder` knows it."""
    _make_folder(folder / "demo")
    (folder / DEMO_MARK).touch()
    return folder / "demo"


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def open_run(folder: Path, cfg: CommonFlags, fingerprints: Mapping[str, str]) -> bool:
    """Record the run, on one rank. Returns False, and changes nothing, if it has already finished."""
    flags = json.loads(json.dumps(dataclasses.asdict(cfg), default=str))
    if is_run_folder(folder):
        earlier = read_json_object(folder / "run.json")
        if earlier["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer plainloop. Upgrade to use it.")
        metrics = folder / "metrics.jsonl"
        if metrics.exists() and metrics.stat().st_size:  # otherwise there is nothing to lose
            _refuse_changes(folder, earlier, flags, fingerprints, cfg.leave_results_alone)
            if earlier["finished"]:
                return False
            print(f"The run in {folder} did not finish. Starting it again.", flush=True)
    _make_folder(folder)
    record = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "finished": False,
        "command": sys.argv,
        "flags": flags,
        "fingerprints": dict(fingerprints),
        "versions": {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES},
        "git_commit": _git_commit(),
    }
    write_json(folder / "run.json", record)
    _copy_source(folder / "source")
    return True


def mark_finished(folder: Path) -> None:
    write_json(folder / "run.json", read_json_object(folder / "run.json") | {"finished": True})


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {folder}: {error.strerror}. Choose another --save.") from None


def _refuse_changes(
    folder: Path,
    earlier: Mapping[str, Any],
    flags: Mapping[str, Any],
    fingerprints: Mapping[str, str],
    free_flags: frozenset[str],
) -> None:
    changes = [
        f"{flag_name(name)} was {was}, and is now {flags[name]}"
        for name, was in earlier["flags"].items()
        if name not in free_flags and flags.get(name, was) != was
    ]
    changes += [f"the {name} differs" for name, was in earlier["fingerprints"].items() if fingerprints.get(name) != was]
    if changes:
        raise UserError(list_problems(f"{folder} holds another run. Undo these or choose a new --save:", changes))


def _copy_source(folder: Path) -> None:
    """The script and the project files it imported, since people edit both."""
    script = Path(sys.argv[0]).resolve()
    files = {Path(script.name): script} if script.is_file() else {}
    for name, module in list(sys.modules.items()):
        if not (file := getattr(module, "__dict__", {}).get("__file__")) or not Path(file).is_absolute():
            continue
        package = name.partition(".")[0]
        root = PROJECT if package in ("common", "recipes") else script.parent
        is_own = Path(file).is_relative_to(root / package) or Path(file) == root / f"{package}.py"
        if is_own and (root.name != "site-packages" or package in ("common", "recipes")):
            files[Path(file).relative_to(root)] = Path(file)
    contents = {relative: path.read_bytes() for relative, path in files.items()}  # the script may be in `folder`
    shutil.rmtree(folder, ignore_errors=True)
    for relative, content in contents.items():
        (folder / relative).parent.mkdir(parents=True, exist_ok=True)
        (folder / relative).write_bytes(content)


def _git_commit() -> str | None:
    if not (PROJECT / ".git").exists() or not shutil.which("git"):
        return None
    git = subprocess.run(["git", "-C", PROJECT, "rev-parse", "HEAD"], capture_output=True, text=True, check=False)
    return git.stdout.strip() if git.returncode == 0 else None
