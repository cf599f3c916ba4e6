"""The files of a model that its export copies as they are."""

import shutil
from collections.abc import Container, Iterator
from fnmatch import fnmatch
from pathlib import Path

from common.checkpointing.run_folder import RUN_FILES, is_run_folder
from common.pretrained.hub import OTHER_WEIGHT_FORMATS
from common.pretrained.model_folder import PROCESSOR_FILES, processor_files


def copy_companions(model: Path, weight_files: Container[Path], processor: Path, staging: Path) -> None:
    """Everything that belongs to the model but its weight files."""
    left_out = [".*", "adapter", *OTHER_WEIGHT_FORMATS, *PROCESSOR_FILES]  # an earlier run's adapter is merged
    left_out += RUN_FILES  # whoever wrote them, they would replace this run's own
    for entry in model.iterdir():
        if entry not in weight_files and not any(fnmatch(entry.name, pattern) for pattern in left_out):
            for path in files_under(entry):
                (staging / path.relative_to(model)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, staging / path.relative_to(model))
    for path in processor_files(processor):
        shutil.copyfile(path, staging / path.name)


def files_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and not is_run_folder(path):  # --save may lie inside --load
        for child in sorted(path.iterdir()):
            yield from files_under(child)
