"""Opening what --load names: a whole model, or a peft adapter with its base."""

import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from torch import Size

from common.distributed.world import World
from common.errors import UserError, escape_controls
from common.pretrained.adapter_folder import Adapter, MergedFolder
from common.pretrained.hub import find_folder, find_folder_once
from common.pretrained.model_folder import ModelFolder, is_adapter_folder
from common.pretrained.weights import Stored
from recipes.shared.vlm.chat import ChatFormat
from recipes.shared.vlm.families import build_model
from recipes.shared.vlm.model import VisionLanguageModel


class OpenedModel(NamedTuple):
    model: VisionLanguageModel  # without weights
    chat: ChatFormat
    weights: ModelFolder
    processor: Path


def open_model(
    load: str, processor_path: str | None = None, base_model: str | None = None, world: World | None = None
) -> OpenedModel:
    """From the flags of these names. With a `world`, every rank must call this, and it downloads only once."""

    def find(name: str, flag: str) -> Path:
        return find_folder_once(name, world, flag) if world else find_folder(name, flag)

    folder = find(load, "--load")
    if not is_adapter_folder(folder):
        if base_model:
            raise UserError(f"--base-model is for a peft adapter, and --load {load} is none.")
        weights = ModelFolder(folder)
        processor = find(processor_path, "--processor-path") if processor_path else folder
        return OpenedModel(*build_model(weights, processor), weights, processor)

    adapter = Adapter(folder)
    base_name = base_model or _base_named_by(adapter)
    try:
        base = ModelFolder(find(base_name, "--base-model" if base_model else f"the base model of {load},"))
    except UserError as error:
        raise UserError(f"{error} --base-model says where the adapter's base is.") from None
    processor = find(processor_path, "--processor-path") if processor_path else _processor_of(folder, base.path)
    model, chat = build_model(base, processor)
    merged = MergedFolder(base.path, base_name, adapter, _key_finder(model, base, adapter))
    if world is None or world.is_main:
        message = f"The adapter {load} is merged into {base_name}, with the processor in {processor}."
        print(escape_controls(message), file=sys.stderr)
    return OpenedModel(model, chat, merged, processor)


def _base_named_by(adapter: Adapter) -> str:
    name, revision = adapter.config.get("base_model_name_or_path"), adapter.config.get("revision")
    if not (name and isinstance(name, str)):
        raise UserError(f"the adapter {adapter.path} names no base model. Give --base-model.")
    return name if revision in (None, "", "main") or Path(name).is_dir() else f"{name}@{revision}"


def _processor_of(adapter: Path, base: Path) -> Path:
    """The one that the adapter was trained with, which may have another template or picture size than its base's."""
    has_tokenizer = any(adapter.glob("tokenizer*.json"))
    if has_tokenizer and (any(adapter.glob("*processor_config.json")) or not any(base.glob("*processor_config.json"))):
        return adapter
    export = adapter.absolute().parent  # those of earlier releases have no processor in adapter/
    if adapter.absolute().name == "adapter" and (export / "config.json").is_file() and any(export.glob("tokenizer*")):
        return export
    return base


def _key_finder(model: VisionLanguageModel, base: ModelFolder, adapter: Adapter) -> Callable[[str, Size], str]:
    """An adapter names a weight as the transformers of its day did, which need not be how the files name it."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(parameters.values())
    tied = {model.stored_as(name, weight.shape).keys[0] for name, weight in parameters.items() if uses[weight] > 1}

    def stored_as(name: str, shape: Size) -> Stored:
        if name not in base.tensors and (architecture := getattr(model, "architecture", None)):
            name = architecture.current_name(name)
        return model.stored_as(name, shape)

    def changes_them_apart() -> bool:
        changes = [one for name, one in adapter.changes.items() if stored_as(name, one.shape).keys[0] in tied]
        tables = [one.whole for one in changes if one.whole is not None and one.up is None]
        return bool(changes) and not (len(tables) == len(tied) and all(map(tables[0].equal, tables)))

    def key_of(name: str, shape: Size) -> str:
        stored = stored_as(name, shape)
        if stored.keys[0] in tied and changes_them_apart():
            raise UserError("is both the embedding table and the head there, and an adapter changes them apart")
        if stored.transposed or len(stored.keys) > 1:
            raise UserError("holds stacked experts, which the files lay out otherwise")
        if stored.keys[0] in tied - base.tensors.keys():  # the files have it under its other name only
            return min(tied & base.tensors.keys())
        return name if name in base.tensors else stored.keys[0]

    return key_of
