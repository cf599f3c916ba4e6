"""A LoRA adapter in peft's files, and its base model with the adapter merged in as each weight is read."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Size, Tensor

from common.data.text_files import read_json_object
from common.errors import UserError, list_problems
from common.files import digest, file_fingerprint, write_json
from common.pretrained.lora import name_without_lora, outermost_modules
from common.pretrained.model_files import note_opened
from common.pretrained.model_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelFolder
from common.pretrained.rounding import round_stochastically
from common.pretrained.weights import Layout

PREFIX = "base_model.model."  # of every key in peft's file
MERGE_IT_YOURSELF = "Merge it into its base with peft's merge_and_unload, and give the result."
# Any other setting that is switched on is refused, so that a new variant of LoRA is never taken for the plain one.
PLAIN_SETTINGS = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "lora_dropout", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("eva_config", "runtime_config", "megatron_core", "qalora_group_size", "ensure_weight_tying"),
}
# The other initialisations, such as PiSSA, also change the base weights.
PLAIN_VALUES = {"init_lora_weights": (True, "gaussian", "eva", "orthogonal"), "bias": ("none",)}


@dataclass
class Change:
    """What an adapter does to one weight: it replaces it by `whole`, or adds `up @ down`, or both."""

    whole: Tensor | None = None  # from peft's `modules_to_save`
    up: Tensor | None = None  # (out, rank), with the scale multiplied in
    down: Tensor | None = None  # (rank, in)

    @property
    def shape(self) -> Size:
        if self.up is not None and self.down is not None:
            return Size([len(self.up), self.down.size(1)])
        assert self.whole is not None
        return self.whole.shape

    def then(self, later: "Change") -> "Change":
        """One change that equals this one followed by `later`. It has either `whole` or the two factors."""
        changes = [later] if later.whole is not None else [self, later]
        ups = [change.up for change in changes if change.up is not None]
        downs = [change.down for change in changes if change.down is not None]
        if (whole := changes[0].whole) is None:
            return Change(up=torch.cat(ups, dim=1), down=torch.cat(downs))
        return Change(whole=whole.float() + torch.cat(ups, dim=1) @ torch.cat(downs) if ups else whole)


class Adapter:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = read_json_object(path / ADAPTER_CONFIG)
        self._require_plain_lora()
        self.changes = self._read_changes()  # by the parameter's name in transformers

    def fingerprint(self) -> str:
        scales = [self.config.get(key) for key in ("lora_alpha", "use_rslora", "alpha_pattern")]
        return digest([scales, file_fingerprint(self.path / ADAPTER_WEIGHTS)])

    def _require_plain_lora(self) -> None:
        if (kind := self.config.get("peft_type")) != "LORA":
            raise UserError(f"{self.path} is an adapter of type {kind}, and only LORA can be read. {MERGE_IT_YOURSELF}")
        for key, value in self.config.items():
            if value and key not in PLAIN_SETTINGS and value not in PLAIN_VALUES.get(key, ()):
                raise UserError(f"{self.path} sets `{key}` to {value!r:.60}, which is not read. {MERGE_IT_YOURSELF}")

    def _read_changes(self) -> dict[str, Change]:
        file = self.path / ADAPTER_WEIGHTS
        if not file.is_file():
            raise UserError(f"{self.path} has no {ADAPTER_WEIGHTS}. peft's save_pretrained writes one.")
        try:
            tensors = {key.removeprefix(PREFIX): tensor for key, tensor in load_file(file).items()}
        except SafetensorError as error:
            raise UserError(f"{file} is damaged ({error}). Download or copy it again.") from None
        if not tensors:
            raise UserError(f"{file} holds no weights.")

        changes: dict[str, Change] = {}
        for key, tensor in tensors.items():
            if ".lora_" not in key:
                changes.setdefault(name_without_lora(key), Change()).whole = tensor
                continue
            layer, _, ending = key.partition(".lora_")
            up, down = tensors.get(f"{layer}.lora_B.weight"), tensors.get(f"{layer}.lora_A.weight")
            if ending not in ("A.weight", "B.weight") or up is None or down is None or down.ndim != 2:
                raise UserError(f"{file} holds {key}, which is no factor of a linear layer. {MERGE_IT_YOURSELF}")
            change = changes.setdefault(f"{layer}.weight", Change())
            change.up, change.down = self._scale(layer, rank=len(down)) * up.float(), down.float()
        return changes

    def _scale(self, layer: str, rank: int) -> float:
        alpha = self.config.get("lora_alpha", 8)  # peft's default
        for pattern, own_alpha in (self.config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                alpha = own_alpha
                break
        if not isinstance(alpha, int | float):
            raise UserError(f"{self.path / ADAPTER_CONFIG}: `lora_alpha` must be a number, not {alpha!r:.40}.")
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)


class MergedFolder(ModelFolder):
    """The base model's folder, whose `read` gives merged weights. Nothing is written.

    `key_of` gives the key in the base's files for a parameter's name and shape. It may refuse with a UserError.
    """

    def __init__(self, base: Path, base_name: str, adapter: Adapter, key_of: Callable[[str, Size], str]) -> None:
        super().__init__(base)
        self.adapter, self.key_of = adapter, key_of
        self.rounds_to = torch.float32  # set to the type that the model computes in
        self.changes: dict[str, Change] = {}  # by key
        self.names: dict[str, str] = {}  # what the adapter calls each key
        problems = []
        for name, change in adapter.changes.items():
            try:
                key = self._find(name, change.shape)
            except UserError as error:
                problems.append(f"{name} {error}")
            else:
                self.changes[key], self.names[key] = change, name
        if problems:
            raise UserError(list_problems(f"the adapter {adapter.path} cannot be merged into {base_name}:", problems))
        note_opened([adapter.path / ADAPTER_WEIGHTS])

    def _find(self, name: str, shape: Size) -> str:
        key = self.key_of(name, shape)
        if key not in self.tensors:
            raise UserError("is no weight of that model")
        if self.tensors[key].shape != shape:
            raise UserError(f"has shape {list(shape)}, and {list(self.tensors[key].shape)} in that model")
        return key

    def read(self, key: str, start: int = 0, stop: int | None = None) -> Tensor:
        """A merged weight is rounded stochastically, since the nearest bf16 is often the base's own weight."""
        change = self.changes.get(key, Change())
        rows = super().read(key, start, stop) if change.whole is None else change.whole[start:stop]
        if change.up is None or change.down is None:
            return rows
        return round_stochastically(rows.float() + change.up[start:stop] @ change.down, self.rounds_to, key, start)

    def fingerprint(self) -> str:
        return digest([super().fingerprint(), self.adapter.fingerprint()])

    def add_own_adapter_to(self, folder: Path, layout: Layout, tied: Mapping[str, str]) -> None:
        """Rewrite an adapter that was trained on the merged weights as one for the base, which peft can then load."""
        names = {}  # today's names for the keys, since the earlier adapter may use those of an older transformers
        for name, (stored, *_) in layout.items():
            if len(stored.keys) == 1:
                names[stored.keys[0]] = name_without_lora(name)
        later = Adapter(folder)
        later_changes = {self.key_of(name, change.shape): change for name, change in later.changes.items()}
        changes = {}
        for key in sorted(self.changes.keys() | later_changes.keys()):
            change = self.changes.get(key, Change()).then(later_changes.get(key, Change()))
            changes[names.get(key) or self.names[key]] = change
        for name, first in tied.items():
            if first in changes and (table := changes[first].whole) is not None:
                changes[name] = Change(whole=table.clone())
        _write_adapter(folder, changes, later.config)


def _write_adapter(folder: Path, changes: Mapping[str, Change], config: Mapping[str, Any]) -> None:
    """Zeros bring all factors to one rank, and their scale is 1."""
    rank = max((len(change.down) for change in changes.values() if change.down is not None), default=1)
    tensors, adapted, whole = {}, [], set()
    for name, change in changes.items():
        layer, _, _ = name.rpartition(".")
        if change.whole is not None:
            tensors[PREFIX + name] = change.whole
            whole.add(layer)
        elif change.up is not None and change.down is not None:
            missing = rank - len(change.down)
            tensors[f"{PREFIX}{layer}.lora_A.weight"] = F.pad(change.down, (0, 0, 0, missing))
            tensors[f"{PREFIX}{layer}.lora_B.weight"] = F.pad(change.up, (0, missing))
            adapted.append(layer)
    settings = {"r": rank, "lora_alpha": rank, "target_modules": adapted, "modules_to_save": outermost_modules(whole)}
    write_json(folder / ADAPTER_CONFIG, {**config, **settings})
    (folder / ADAPTER_WEIGHTS).unlink()  # its tensors may be mapped from it
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
