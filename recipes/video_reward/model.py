"""The root module: a video into the embeddings, the decoder's layers, and a reward for each dimension."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Size, Tensor, nn
from transformers import AutoModel

from common.data.collate import attention_arguments
from common.data.text_files import read_json_object
from common.distributed.sharding import fill_rows, parameters_on_meta
from common.errors import UserError
from common.flags import LoraFlags
from common.pretrained.lora import add_lora, is_lora_weight, lora_flags
from common.pretrained.new_tokens import NEW_ROWS, NewRows
from common.pretrained.weights import Stored
from recipes.shared.flops import causal_pairs, flops_per_token, matrices_of
from recipes.shared.vision_language import insert_media, run_layers
from recipes.video_reward.backbones import PIXELS
from recipes.video_reward.clips import Clips
from recipes.video_reward.source import Source


class RewardModel(nn.Module):
    """Built without weights."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.source, self.backbone, self.pooling = source, source.backbone, source.settings.reward_token
        with parameters_on_meta():
            self.model = AutoModel.from_config(copy.deepcopy(self.backbone.sizes), dtype=torch.float32)
            self.rm_head = nn.Linear(self.decoder.config.hidden_size, source.settings.output_dim, bias=False)
        self.backbone.prepare(self.model)
        self.new_rows: NewRows | None = None
        for name, values in _pixel_statistics(source).items():
            self.register_buffer(name, 255 * torch.tensor(values), persistent=False)

    @property
    def decoder(self) -> Any:
        return self.model.get_submodule(self.backbone.decoder)

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.model.get_submodule(self.backbone.tower_blocks), *self.decoder.layers]

    def forward(self, clips: Clips) -> Tensor:
        """(clips, dimensions), in float32."""
        decoder, pixels = self.decoder, clips.video[PIXELS]
        per_channel = (3, *[1] * (pixels.ndim - 2))
        pixels = (pixels - self.pixel_mean.view(per_channel)) / self.pixel_std.view(per_channel)
        media = self.backbone.encode(self.model, pixels, clips.video)
        if self.new_rows is None:
            embeddings = decoder.embed_tokens(clips.input_ids)  # (tokens, width)
        else:
            embeddings = self.new_rows.embed("input", decoder.embed_tokens, clips.input_ids)
        hidden = insert_media(embeddings, media, clips.video_positions)

        inputs = {"position_embeddings": decoder.rotary_emb(hidden, clips.position_ids)}
        inputs |= attention_arguments(clips.boundaries, clips.lengths)
        hidden, _ = run_layers(decoder.layers, hidden, media, clips.video_positions, **inputs)

        if self.pooling == "mean" and clips.lengths:
            by_clip = decoder.norm(hidden).float().split(clips.lengths)
            states = torch.stack([own.mean(0, keepdim=True) for own in by_clip])  # (clips, 1, width)
        else:
            states = decoder.norm(hidden[clips.reward_positions]).float()  # (clips, dimensions, width)
        return (states * self.rm_head.weight.float()).sum(-1)  # a head of one row serves every dimension

    def part_of(self, name: str) -> str:
        """Which rate a parameter takes. Adapters take the language model's, wherever they are."""
        if name.startswith((NEW_ROWS, "rm_head")):
            return "head" if name.startswith("rm_head") else "special_tokens"
        if is_lora_weight(name) or name.startswith(f"model.{self.backbone.decoder}."):
            return "llm"
        return "merger" if name.removeprefix("model.").startswith(self.backbone.mergers) else "vision"

    def stored_as(self, name: str, shape: Size) -> Stored:
        return self.source.stored_as(name, shape)

    def choose_what_trains(self, flags: Mapping[str, Any]) -> None:
        """A checkpoint's own adapters go on training if they are the ones asked for; otherwise they are merged."""
        source, excluded = self.source, flags["lora_namespan_exclude"]
        if flags["lora_rank"]:
            may_adapt_towers = flags["vision_lora"] and "visual" not in excluded
            targets = [
                name
                for name, module in self.model.named_modules(prefix="model")
                if isinstance(module, nn.Linear) and (self.part_of(name) == "llm" or may_adapt_towers)
                if not any(span in name.replace("language_model.", "") for span in excluded)
            ][-max(flags["num_lora_modules"], 0) :]
            if not targets:
                raise UserError("--lora-namespan-exclude leaves no layer to adapt.")
            add_lora(self, targets, lora_flags(flags), use_rslora=flags["use_rslora"])
            is_alike = all(
                flags[name] == source.start.lora.get(name) for name in ("lora_rank", "lora_alpha", "use_rslora")
            )
            source.merges_adapters = not (is_alike and source.adapters.keys() == set(targets))

        adapts_towers = bool(flags["lora_rank"] and flags["vision_lora"])
        trains = {"llm": not (flags["lora_rank"] or flags["freeze_llm"]), "head": True}
        trains |= {
            "vision": not (flags["freeze_vision_tower"] or adapts_towers),
            "merger": flags["tune_merger"] and not adapts_towers,
        }
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(is_lora_weight(name) or (trains[self.part_of(name)] and name != source.table_name))
        if source.token_ids and self.pooling == "special":
            table = {"input": source.table_name.removesuffix(".weight")}
            self.new_rows = NewRows(table, source.token_ids, self.rm_head.in_features)

    def keep_adapters_apart(self) -> None:
        """For scoring in bf16, as in training. Merged weights would round a small update away."""
        if self.source.adapters:
            lora = self.source.start.lora
            flags = LoraFlags(lora_rank=lora["lora_rank"], lora_alpha=lora["lora_alpha"])
            add_lora(self, list(self.source.adapters), flags, use_rslora=lora["use_rslora"])
            self.source.merges_adapters = False

    def load_adapters(self) -> None:
        for module, sides in ({} if self.source.merges_adapters else self.source.adapters).items():
            for side, tensor in sides.items():
                fill_rows(self.get_parameter(f"{module}.lora_{side}.default.weight"), tensor)

    def count_flops(self, clips: Clips) -> float:
        if not clips.lengths:
            return 0
        blocks, (patches, tower_pairs) = (
            self.model.get_submodule(self.backbone.tower_blocks),
            self.backbone.tower_work(clips.video),
        )
        through_tower = any(p.requires_grad for p in blocks.parameters())
        mergers = [one for name, one in self.model.named_modules() if name in self.backbone.mergers]
        attention = self.decoder.layers[0].self_attn
        return (
            flops_per_token(matrices_of(self.decoder.layers)) * sum(clips.lengths)
            + 12 * attention.q_proj.out_features * len(self.decoder.layers) * causal_pairs(clips.lengths)
            + flops_per_token(matrices_of(blocks), through_tower) * patches
            + (12 if through_tower else 4) * tower_pairs
            + sum(flops_per_token(matrices_of(one), through_tower) for one in mergers) * len(clips.video_positions)
        )


def _pixel_statistics(source: Source) -> dict[str, list[float]]:
    folder = source.start.base.path
    found: dict[str, list[float]] = {}
    for name in (
        "preprocessor_config.json",
        "processor_config.json",
        "video_preprocessor_config.json",
    ):  # the last wins
        settings = read_json_object(folder / name) if (folder / name).exists() else {}
        for section in (settings, settings.get("image_processor", {}), settings.get("video_processor", {})):
            found |= {f"pixel_{key}": section[f"image_{key}"] for key in ("mean", "std") if f"image_{key}" in section}
    if len(found) < 2:
        raise UserError(f"{folder} has no processor settings that give image_mean and image_std.")
    return found
