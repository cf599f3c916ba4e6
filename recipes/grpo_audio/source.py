"""Loading a model, sharded or whole, and writing the trained one."""

from collections.abc import Callable
from pathlib import Path

import torch

from common.errors import UserError
from common.export import TrainedWeights, write_export
from common.flags import CommonFlags
from common.hub import find_folder_once
from common.model_folder import ModelFolder
from common.records import read_json_object
from common.sharding import shard
from common.tuning import tune_blocks, tune_decoding
from common.weights import Layout, load_unsharded, load_weights, match_layout
from common.world import World
from recipes.grpo_audio.flags import AudioFlags
from recipes.grpo_audio.model import AudioLM

RECORD, RECORD_FORMAT, RECORD_VERSION = "plainloop.json", "plainloop-grpo-audio", 1


def shard_and_load(model: AudioLM, cfg: CommonFlags, world: World) -> None:
    """Shard first, so that each rank reads only its own slices. A collective."""
    layout = match_layout(model, model.source, model.stored_as)
    tune_blocks([*model.blocks, model.target_log_probs], cfg, world.device)
    model.decoding_forward = tune_decoding(cfg, world.device)
    shard(model, model.blocks, cfg, world)
    load_weights(model, model.source, layout)


def find_reference(model: AudioLM, beta: float, cfg: AudioFlags, world: World) -> AudioLM | None:
    """The KL term's model, still without weights: none, the policy without its adapters, or a frozen copy."""
    if not beta:
        return None
    if cfg.original_model_name_or_path is None:
        return model if cfg.lora_rank and len(cfg.rates()) == 1 else AudioLM(model.source).eval()
    folder = find_folder_once(cfg.original_model_name_or_path, world, "--original-model-name-or-path")
    reference = AudioLM(ModelFolder(folder)).eval()
    if reference.sizes.text_config.vocab_size != model.sizes.text_config.vocab_size:
        raise UserError(f"the reference in {folder} has another vocabulary than --load.")
    match_layout(reference, reference.source, reference.stored_as)
    return reference


def load_whole(folder: Path, device: torch.device, dtype: torch.dtype) -> AudioLM:
    model = AudioLM(ModelFolder(folder)).eval()
    load_unsharded(model, model.source, model.stored_as, device, dtype)
    return model


def exporter(model: AudioLM, layout: Layout, reward_format: str, folder: Path) -> Callable[[TrainedWeights], None]:
    """In the source's own layout, with a record of the prompt's ending. `model` itself needs no weights."""
    record = {RECORD: {"format": RECORD_FORMAT, "format_version": RECORD_VERSION, "reward_format": reward_format}}
    return lambda trained: write_export(model, trained, model.source, layout, model.source.path, folder, record)


def recorded_format(folder: Path) -> str | None:
    record = read_json_object(folder / RECORD) if (folder / RECORD).exists() else {}
    if record.get("format") == RECORD_FORMAT and record["format_version"] > RECORD_VERSION:
        raise UserError(f"{folder} was written by a newer plainloop. Upgrade to use it.")
    return record.get("reward_format")
