"""Writing a trained model, one parameter at a time, so that an interruption leaves no half model.

In `write_export`, each weight file keeps its source's header, so names, shapes, types and the index hold by
construction. Tensors that did not train are copied as bytes, whether or not we ever loaded them.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.checkpointing.companions import copy_companions, files_under
from common.checkpointing.export_check import check_export
from common.checkpointing.rounding import round_stochastically
from common.checkpointing.run_folder import is_run_folder
from common.data.workers import every_core
from common.distributed.sharding import reshard
from common.distributed.world import World
from common.errors import UserError, list_problems
from common.files import flush_to_disk, make_folder, share_like_its_folder
from common.pretrained.adapter_folder import MergedFolder
from common.pretrained.export_record import write_record
from common.pretrained.lora import is_lora_weight, lora_update, save_adapter
from common.pretrained.model_files import require_unchanged_files
from common.pretrained.model_folder import (
    FLOAT_TYPES,
    ModelFolder,
    TensorSpec,
    Weights,
    create_shards,
    write_tensor,
)
from common.pretrained.new_tokens import CHOSEN, ResizedTables
from common.pretrained.weights import READ_ELEMENTS, Layout

TrainedWeights = Iterable[tuple[str, Tensor]]  # each parameter that requires a gradient, whole

ADAPTED = ".base_layer.weight"
STAGING = ".export"
COPY_BYTES = 2**23

# What `staged` checks the export under way against.
_expected_shapes: dict[str, tuple[int, ...]] = {}
_trained_keys: set[str] = set()


def export_on_main(model: nn.Module, world: World, write: Callable[[TrainedWeights], None]) -> None:
    """Every rank must call this, and rank 0 writes. No rank holds more than one whole parameter, adapters aside."""
    reshard(model)

    def gathered() -> Iterator[tuple[str, Tensor]]:
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                world.barrier()  # the others wait here, not on their devices, while rank 0 writes
                yield name, parameter.detach().to(world.device).full_tensor()  # type: ignore[attr-defined]

    if world.is_main:
        with every_core():
            write(gathered())
    else:
        for _ in gathered():
            pass
    world.barrier()


def write_export(
    model: nn.Module,
    trained: TrainedWeights,
    source: ModelFolder,
    layout: Layout,
    processor: Path,
    folder: Path,
    record: tuple[str, Mapping[str, Any]] | None = None,
    *,
    rounding: str = "nearest",
) -> None:
    """In the source's own layout, with any `record`: a recipe's name and content. `model` itself needs no weights."""
    with staged(folder) as staging:
        expect_tensors(source.tensors)
        copy_companions(source.path, source.shards, processor, staging)
        if record:
            write_record(staging, *record)

        def write(key: str, tensor: Tensor) -> None:
            place = source.tensors[key]
            write_tensor(replace(place, file=staging / place.file.name), tensor)

        changed = changed_keys(model, layout)
        # If the run started from a peft adapter, the weights that it was merged into differ from the files too.
        merged = source.changes.keys() if isinstance(source, MergedFolder) else set()
        _copy_unchanged(source, changed, staging)
        for key in merged - changed:
            write(key, source.read(key))
        for name, whole in changed_weights(model, trained, source, layout, staging):
            if rounding == "stochastic":
                whole = round_stochastically(whole, FLOAT_TYPES[source.tensors[layout[name][0].keys[0]].dtype], name)
            for stored in layout[name]:
                for key, rows in zip(stored.keys, whole.chunk(len(stored.keys)), strict=True):
                    write(key, rows.mT if stored.transposed else rows)
        if isinstance(source, MergedFolder) and (staging / "adapter").exists():
            source.add_own_adapter_to(staging / "adapter", layout)


def write_resized(
    model: nn.Module, trained: TrainedWeights, source: ResizedTables, layout: Layout, staging: Path
) -> None:
    """New weight files, for a model whose embedding tables have another length than their source's."""
    specs = {key: spec for key, spec in source.tensors.items() if not key.endswith(CHOSEN)}
    expect_tensors(specs)
    places = create_shards(staging, specs)
    for key in places.keys() - changed_keys(model, layout):
        write_tensor(places[key], source.read(key))
    for name, whole in changed_weights(model, trained, source, layout, staging):
        key = layout[name][0].keys[0]
        if key.endswith(CHOSEN):
            key, whole = key.removesuffix(CHOSEN), source.with_chosen_rows(key.removesuffix(CHOSEN), whole)
        for copy in _copies_of(key, layout):
            write_tensor(places[copy], whole)


def _copies_of(key: str, layout: Layout) -> list[str]:
    """The key itself, and any other under which the same tied weight is stored."""
    for copies in layout.values():
        keys = [stored.keys[0] for stored in copies]
        if key in keys:
            return keys
    raise KeyError(key)


def expect_tensors(specs: Mapping[str, TensorSpec]) -> None:
    """Inside `staged`: the export is refused unless its files hold exactly these names and shapes."""
    _expected_shapes.update({key: spec.shape for key, spec in specs.items()})


def changed_keys(model: nn.Module, layout: Layout) -> set[str]:
    changed = [name for name in layout if model.get_parameter(name).requires_grad or name.endswith(ADAPTED)]
    return {key for name in changed for stored in layout[name] for key in stored.keys}


def changed_weights(
    model: nn.Module, trained: TrainedWeights, source: Weights, layout: Layout, staging: Path
) -> Iterator[tuple[str, Tensor]]:
    """What trained in full, then the weights that LoRA is merged into. Also saves the adapter."""
    merged, adapter = [name for name in layout if name.endswith(ADAPTED)], {}
    _trained_keys.update(key.partition(":")[0] for key in changed_keys(model, layout))  # a suffix names some rows
    awaited = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    for name, whole in trained:
        awaited.discard(name)
        if merged:
            adapter[name] = whole if is_lora_weight(name) else whole.cpu()  # so they are merged on the device
        if not is_lora_weight(name):
            yield name, whole
    if missing := sorted(awaited - layout.keys()):
        raise UserError(list_problems("the checkpoint lacks these adapters, which its flags call for:", missing))
    for name in sorted(awaited):  # an edited script froze them, which an export tool cannot tell from its flags
        stored = layout[name][0]
        whole = torch.cat([source.read(key) for key in stored.keys])
        yield name, whole.mT if stored.transposed else whole
    for name in merged:  # onto the stored weight, which may be more exact than the bf16 one in memory
        weight = lora_update(model, name, adapter)
        rows_at_once = max(1, READ_ELEMENTS // weight.size(1))
        for start in range(0, len(weight), rows_at_once):
            stored_rows = source.read(layout[name][0].keys[0], start, start + rows_at_once)
            weight[start : start + rows_at_once] += stored_rows.to(weight.device)
        yield name, weight
    if merged:
        save_adapter(model, adapter, staging / "adapter")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A hidden folder to write into. Its content is checked, and only then moves up into `folder`.

    Nothing loads without config.json, so the old one is removed first and the new one moves last.
    """
    staging = folder / STAGING
    shutil.rmtree(staging, ignore_errors=True)
    make_folder(staging)
    require_unchanged_files()
    _expected_shapes.clear()
    _trained_keys.clear()
    try:
        yield staging
    finally:
        require_unchanged_files()  # also after an error, of which this would be the cause
    check_export(staging, _expected_shapes, _trained_keys)
    for path in files_under(staging):
        share_like_its_folder(path)
        flush_to_disk(path)
    (folder / "config.json").unlink(missing_ok=True)
    for entry in sorted(staging.iterdir(), key=lambda entry: entry.name == "config.json"):
        if entry.is_dir():
            shutil.rmtree(folder / entry.name, ignore_errors=True)
        entry.replace(folder / entry.name)
    staging.rmdir()
    flush_to_disk(folder)


def check_export_folder(folder: Path) -> None:
    """For an export outside a run: the folder must be new, empty, or hold an export that was cut short."""
    is_taken = folder.is_file() or any(not path.name.startswith(".") for path in folder.glob("*"))
    if is_run_folder(folder) or (is_taken and not (folder / STAGING).exists()):
        raise UserError(f"--save {folder} is not empty. Choose a new folder.")


def _copy_unchanged(source: ModelFolder, changed: set[str], staging: Path) -> None:
    for shard in source.shards:
        holes = sorted((t.start, t.end) for key in changed if (t := source.tensors[key]).file == shard)
        size = shard.stat().st_size
        with shard.open("rb") as old, (staging / shard.name).open("wb") as new:
            for start, end in [*holes, (size, size)]:
                while block := old.read(min(COPY_BYTES, start - old.tell())):
                    new.write(block)
                old.seek(end)
                new.seek(end)
