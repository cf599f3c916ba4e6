"""Writing a trained model in its source's own layout, one parameter at a time.

Each weight file keeps its source's header, so names, shapes, types and the index hold by
construction. Tensors that did not train are copied as bytes, whether or not we ever loaded them.
"""

import shutil
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

import torch
from torch import Tensor, nn

from common.errors import UserError
from common.files import flush_to_disk
from common.hub import OTHER_WEIGHT_FORMATS
from common.lora import is_lora_weight, lora_update, save_adapter
from common.model_folder import FLOAT_TYPES, PROCESSOR_FILES, ModelFolder, as_bytes, processor_files
from common.run_folder import RUN_FILES, is_run_folder
from common.sharding import reshard
from common.weights import Layout, Stored
from common.world import World

STAGING = ".export"
COPY_BYTES = 2**26


def export_model(
    model: nn.Module, source: ModelFolder, layout: Layout, processor: Path, folder: Path, world: World
) -> None:
    """A collective. Rank 0 writes; no rank holds more than one whole parameter, adapters aside."""
    reshard(model)

    def gathered() -> Iterator[tuple[str, Tensor]]:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                world.barrier()  # the others wait here, not on their devices, while rank 0 writes
                yield name, parameter.detach().full_tensor()  # type: ignore[attr-defined]

    if world.is_main:
        write_export(model, gathered(), source, layout, processor, folder)
    else:
        for _ in gathered():
            pass
    world.barrier()


def write_export(
    model: nn.Module,
    trained: Iterable[tuple[str, Tensor]],
    source: ModelFolder,
    layout: Layout,
    processor: Path,
    folder: Path,
) -> None:
    """`trained` gives each parameter that requires a gradient, whole. `model` itself needs no weights."""
    staging = folder / STAGING
    merged = [name for name in layout if name.endswith(".base_layer.weight")]
    changed = [name for name in layout if model.get_parameter(name).requires_grad] + merged
    changed_keys = {key for name in changed for stored in layout[name] for key in stored.keys}
    _copy_unchanged(source, processor, changed_keys, staging)

    adapter = {}
    for name, whole in trained:
        if merged:
            adapter[name] = whole.cpu()
        if not is_lora_weight(name):
            _write_parameter(whole, layout[name], source, staging)
    for name in merged:  # onto the stored weight, which may be more exact than the bf16 one in memory
        base = source.read(layout[name][0].keys[0]).float()
        _write_parameter(base + lora_update(model, name, adapter), layout[name], source, staging)
    if merged:
        save_adapter(model, adapter, staging / "adapter")
    _publish(staging, folder)


def check_export_folder(folder: Path) -> None:
    """For an export outside a run: the folder must be new, empty, or hold an export that was cut short."""
    is_taken = folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*"))
    if is_run_folder(folder) or (is_taken and not (folder / STAGING).exists()):
        raise UserError(f"--save {folder} is not empty. Choose a new folder.")


def _copy_unchanged(source: ModelFolder, processor: Path, changed_keys: set[str], staging: Path) -> None:
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    for path, relative in _companion_files(source, processor):
        (staging / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, staging / relative)
    for shard in source.shards:
        holes = sorted((t.start, t.end) for key in changed_keys if (t := source.tensors[key]).file == shard)
        size = shard.stat().st_size
        with shard.open("rb") as old, (staging / shard.name).open("wb") as new:
            for start, end in [*holes, (size, size)]:
                while block := old.read(min(COPY_BYTES, start - old.tell())):
                    new.write(block)
                old.seek(end)
                new.seek(end)


def _companion_files(source: ModelFolder, processor: Path) -> Iterator[tuple[Path, Path]]:
    """Everything that belongs to the model but its weight files, with each one's relative path."""
    left_out = [
        ".*",
        "adapter",  # of an earlier run, and already merged
        *OTHER_WEIGHT_FORMATS,
        *PROCESSOR_FILES,
        *RUN_FILES,  # whoever wrote them, they would replace this run's own
    ]
    for entry in sorted(source.path.iterdir()):
        if entry in source.shards or any(fnmatch(entry.name, pattern) for pattern in left_out):
            continue
        yield from ((path, path.relative_to(source.path)) for path in _files_under(entry))
    yield from ((path, Path(path.name)) for path in processor_files(processor))


def _files_under(path: Path) -> Iterator[Path]:
    if path.is_file():
        yield path
    elif path.is_dir() and not is_run_folder(path):  # --save may lie inside --load
        for child in sorted(path.iterdir()):
            yield from _files_under(child)


@torch.no_grad()
def _write_parameter(whole: Tensor, copies: list[Stored], source: ModelFolder, staging: Path) -> None:
    for stored in copies:
        for key, rows in zip(stored.keys, whole.chunk(len(stored.keys)), strict=True):
            place = source.tensors[key]
            rows = (rows.mT if stored.transposed else rows).to(FLOAT_TYPES[place.dtype]).contiguous().cpu()
            with (staging / place.file.name).open("r+b") as file:
                file.seek(place.start)
                file.write(as_bytes(rows))


def _publish(staging: Path, folder: Path) -> None:
    """Nothing loads without config.json, so it goes first and comes back last."""
    for path in _files_under(staging):
        flush_to_disk(path)
    (folder / "config.json").unlink(missing_ok=True)
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == "config.json"):
        if entry.is_dir():
            shutil.rmtree(folder / entry.name, ignore_errors=True)
        entry.replace(folder / entry.name)
    staging.rmdir()
    flush_to_disk(folder)
