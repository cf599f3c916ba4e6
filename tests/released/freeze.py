"""Record a release, so that tests can hold every later one to it. Run it once, when the commit is released.

    python -m tests.released.freeze COMMIT

It writes tests/released/COMMIT/ with that commit's own code: its scripts, its public names, and an archive for each
recipe. An archive has the records, a run stopped after step 3, and the losses that the whole run had.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.cases import CASES
from tests.launcher import ROOT, metrics

HERE = Path(__file__).parent
STOPPED_AFTER = 3
# LoRA keeps these checkpoints small, and is a format of its own to hold on to.
MORE_FLAGS = {"ming": ["--lora-rank", 2], "anole": ["--lora-rank", 2]}


def prepare(recipe, folder):
    """The recipe's test job in `folder`, where every path that a run stores is relative."""
    job = CASES[recipe](folder)
    (folder / "reference").symlink_to(ROOT / "tests/reference")
    return job


def record_job(recipe, release, folder):
    def run(*arguments):
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, *arguments]
        environment = os.environ | {"PYTHONPATH": str(release), "XDG_CACHE_HOME": str(release / "cache")}
        subprocess.run(list(map(str, command)), cwd=folder, env=environment, check=True)

    job = prepare(recipe, folder)
    flags = [str(flag) for flag in job.flags("run", *MORE_FLAGS.get(recipe, []))]
    flags = [flag.removeprefix(f"{folder}/").removeprefix(f"{ROOT}/tests/") for flag in flags]
    shutil.copy(release / job.script, folder)
    run(job.script, *flags, "--stop-after", STOPPED_AFTER)
    run(job.script, *flags, "--save", "finished")
    steps = [{key: row[key] for key in ("step", "loss", "grad_norm")} for row in metrics(folder / "finished")]
    (folder / "expected.json").write_text(json.dumps({"flags": flags, "steps": steps}, indent=1))

    # The base model is left out, since `prepare` makes it again from tests/reference.
    stored = ["run", "expected.json", *(path.name for path in folder.glob("*.jsonl"))]
    stored += [name for name in ("media", "other.mp4") if (folder / name).exists()]
    if recipe == "onegen":
        run("-m", "recipes.onegen.index", "--load", "finished", "--db-path", "db.jsonl", "--output", "db.index")
        shutil.rmtree(folder / "finished/checkpoints")
        stored += ["finished", "db.index"]
    return stored


def main(commit, scratch):
    release, target = scratch / "release", HERE / commit
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as tree:
        tree.extractall(release, filter="data")
    target.mkdir(exist_ok=True)
    for script in release.glob("train_*.py"):
        shutil.copy(script, target)
    names = subprocess.check_output(
        [sys.executable, HERE / "public_names.py"], cwd=release, env=os.environ | {"PYTHONPATH": str(release)}
    )
    (target / "public_names.txt").write_bytes(names)
    for recipe in CASES:
        (folder := scratch / recipe).mkdir()
        stored = record_job(recipe, release, folder)
        with tarfile.open(target / f"{recipe}.tar.xz", "w:xz") as archive:
            for name in stored:
                archive.add(folder / name, name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
