"""Making sure that the starting model's files stay as they were, within a job and from one job to the next.

A run reads them when it starts, at each resume, and again for its export, which may be weeks later.
"""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from common.distributed.world import World
from common.errors import OutsideFailure, UserError, list_problems
from common.files import file_checksum

FileStates = dict[str, dict[str, Any]]  # by absolute path: the file's `stamp` and its `crc32`

_opened: dict[str, list[int] | None] = {}  # each file's stamp when this process opened it
_guarded: FileStates = {}  # those of the run under way


def note_opened(paths: Iterable[Path]) -> None:
    for path in paths:
        _opened[str(path.absolute())] = _stamp(str(path))


def guard_opened_files(earlier: Mapping[str, Any], run_folder: Path, world: World) -> FileStates:
    """Checksum the files opened so far, and refuse any that differs from its `earlier` state. All ranks must call this.

    A file is read only if its stamp is not the earlier one, so a resume usually reads none.
    """
    stamps = world.on_main(lambda: _take_opened(run_folder))
    unknown = [path for path, stamp in stamps.items() if earlier.get(path, {}).get("stamp") != stamp]
    checksums = {path: state["crc32"] for path, state in earlier.items()}
    # A node may have a download of its own, under another path. Rank 0 reads what the others cannot see.
    share = [path for path in unknown[world.rank :: world.size] if _stamp(path) == stamps[path]]
    found: dict[str, int] = {}
    for own in world.gather({path: file_checksum(Path(path)) for path in share}):
        found |= own
    found |= world.on_main(lambda: {path: file_checksum(Path(path)) for path in unknown if path not in found})

    if changed := [path for path in found if checksums.get(path, found[path]) != found[path]]:
        heading = (
            "these files of the starting model have changed since the run began. Restore them, or give a new --save:"
        )
        raise UserError(list_problems(heading, changed))
    states = {path: {"stamp": stamp, "crc32": (checksums | found)[path]} for path, stamp in stamps.items()}
    stop_guarding()
    if world.is_main:
        _guarded.update(copy.deepcopy(states))
    return states


def _take_opened(run_folder: Path) -> dict[str, list[int]]:
    """The stamps, without the run's own export and without files that have gone, such as a demo's drafts."""
    stamps = {}
    for path, stamp_when_opened in _opened.items():
        if Path(path).parent == run_folder.absolute() or (stamp := _stamp(path)) is None:
            continue
        if stamp != stamp_when_opened:
            raise OutsideFailure(f"{path} changed while the job was starting. Run the same command again.")
        stamps[path] = stamp
    _opened.clear()
    return stamps


def stop_guarding() -> None:
    _guarded.clear()


def guard_recorded_files(earlier: Mapping[str, Any]) -> None:
    """For a tool in one process: the files that it has opened must be as a run recorded them."""
    stop_guarding()
    _guarded.update({path: dict(state) for path, state in earlier.items() if path in _opened})
    require_unchanged_files()


def require_unchanged_files() -> None:
    """Call this after reading them. It checks on rank 0 only."""
    for path, state in _guarded.items():
        if (stamp := _stamp(path)) == state["stamp"]:
            continue
        if stamp is None or file_checksum(Path(path)) != state["crc32"]:
            what = "has been moved or deleted" if stamp is None else "has changed"
            raise OutsideFailure(
                f"{path}, a file of the starting model, {what} since the run began. Nothing was exported, "
                "and the checkpoints are sound. Restore it, and run the same command again."
            )
        state["stamp"] = stamp


def _stamp(path: str) -> list[int] | None:
    """With the time of the last change of any kind, which a copy that keeps modification times cannot hide."""
    try:
        status = Path(path).stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
