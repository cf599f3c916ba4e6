"""Reading an export back: before it is published, and when a finished run's command is given again."""

import math
from collections.abc import Container, Mapping
from pathlib import Path

from safetensors.torch import load_file

from common.errors import UserError, list_problems
from common.files import file_checksum
from common.pretrained.export_record import RECORD
from common.pretrained.model_folder import INDEX, PROCESSOR_FILES, ModelFolder
from common.pretrained.weights import READ_ELEMENTS

ADAPTER = "adapter/adapter_model.safetensors"
MODEL_FILES = ("config.json", "model*.safetensors", INDEX, RECORD, *PROCESSOR_FILES, "adapter/*")


def check_export(folder: Path, expected_shapes: Mapping[str, tuple[int, ...]], trained_keys: Container[str]) -> None:
    """Refuse files that lack a tensor, give one another shape, or hold a trained weight that is not finite."""
    if not expected_shapes:  # not a model in the hub's layout
        return
    written = ModelFolder(folder)
    problems = [f"{key} is missing" for key in expected_shapes if key not in written.tensors]
    for key, stored in written.tensors.items():
        if stored.shape != expected_shapes.get(key):
            problems.append(f"{key} has shape {stored.shape}, and should have {expected_shapes.get(key)}")
        elif key in trained_keys and not _is_finite(written, key):
            problems.append(f"{key} is not finite in {stored.dtype}")
    if (folder / ADAPTER).exists():
        adapter = load_file(folder / ADAPTER)
        problems += [f"{key} is not finite" for key, tensor in adapter.items() if not tensor.isfinite().all()]
    if problems:
        heading = "the model is not exported, because it is unsound. If the run has diverged, lower --lr:"
        raise UserError(list_problems(heading, problems))


def _is_finite(folder: ModelFolder, key: str) -> bool:
    stored = folder.tensors[key]
    rows_at_once = max(1, READ_ELEMENTS // math.prod(stored.shape[1:]))
    starts = range(0, stored.shape[0], rows_at_once)
    extremes = (folder.read(key, start, start + rows_at_once).aminmax() for start in starts)  # a NaN reaches both
    return all(math.isfinite(lowest) and math.isfinite(highest) for lowest, highest in extremes)


def list_export(folder: Path) -> dict[str, int | None]:
    """The model's files, with a checksum for weights. The others are settings, which users may edit."""
    paths = sorted(path for pattern in MODEL_FILES for path in folder.glob(pattern))
    return {
        path.relative_to(folder).as_posix(): file_checksum(path) if path.suffix == ".safetensors" else None
        for path in paths
    }


def missing_from_export(folder: Path, listed: Mapping[str, int | None] | None) -> str | None:
    """What a finished run's model has lost, if anything. A run of format version 1 has listed no files."""
    if listed is None:  # an edited script may have exported in a format of its own, and so have neither
        has_hub_layout = (folder / "config.json").exists() or any(folder.glob("model*.safetensors"))
        return _why_unloadable(folder) if has_hub_layout else None
    if missing := [name for name in listed if not (folder / name).is_file()]:
        return f"{folder / missing[0]} is missing."
    for name, checksum in listed.items():
        if checksum is not None and file_checksum(folder / name) != checksum:
            raise UserError(
                f"{folder / name} is damaged, or was changed after the run had finished. "
                "Delete it, and the same command exports the model again."
            )
    return None


def _why_unloadable(folder: Path) -> str | None:
    try:
        ModelFolder(folder).tensors  # noqa: B018  # checks each file's header and length
    except UserError:
        return f"the model in {folder} lacks its config.json or a whole weight file."
    return None
