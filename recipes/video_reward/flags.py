"""The flags that say what the model is, what trains and which pairs are read; and train.sh's own spellings."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import tyro

from common.flags import UNSET, CommonFlags, HiddenSwitch, NeededCount, NeededNumber, Switch, notify
from recipes.video_reward.mindspeed import read_data_json, read_model_json
from recipes.video_reward.settings import ModelChoices, RewardSettings

DEFAULT_LORA = {
    "lora_rank": 64,
    "lora_dropout": 0.05,
    "use_rslora": False,
    "vision_lora": False,
    "num_lora_modules": -1,
}


@dataclass
class RewardFlags(ModelChoices, CommonFlags):
    # --- Prompt and rewards (unset: as the checkpoint)
    output_dim: int | None = None
    """Rows of the head: one for each dimension (the default), or 1, shared by the reward tokens."""

    # --- LoRA
    lora_rank: NeededCount = UNSET
    """Rank of the LoRA adapters. 0: train the decoder itself. Default: the checkpoint's, or 64."""
    lora_dropout: NeededNumber = UNSET
    """Dropout on the adapters' input. Default: the checkpoint's, or 0.05."""
    use_rslora: bool | None = None
    """Scale the adapters by alpha / sqrt(rank)."""
    vision_lora: bool | None = None
    """Adapt the tower and the merger too, and freeze their own weights."""
    num_lora_modules: int | None = None
    """Adapt only so many linear layers, from the end."""
    lora_namespan_exclude: tuple[str, ...] = ()
    """Layers whose name holds one of these get no adapter. Heads and embeddings never do."""

    # --- What trains
    freeze_vision_tower: bool = False
    """Leave the tower as it is."""
    freeze_llm: bool = False
    """Without LoRA: leave the decoder as it is."""
    tune_merger: Switch = True
    """Train the layers between the tower and the decoder."""

    # --- Which pairs are read
    val_fraction: float = 0.02
    """Without --val-path: the share of the pairs held out, by whole prompts. 0: no validation."""
    use_tied_data: Switch = True
    """False drops the pairs that are tied on every dimension."""
    max_samples: int | None = None
    """Read only so many training pairs."""
    val_max_samples: int | None = None
    """Read only so many validation pairs."""
    max_length: int = 6144
    """A clip with more tokens, prompt included, is refused at the start."""
    frame_cache_gib: float = 0
    """Keep up to so much of the sampled frames under --cache-dir. 0: decode every time."""

    # --- MindSpeed-MM's files
    mm_data: Path | None = None
    """MindSpeed-MM's data.json. Any flag overrides it."""
    mm_model: Path | None = None
    """MindSpeed-MM's model.json. Any flag overrides it."""

    # --- For the original's launch scripts
    global_batch_size: NeededCount = UNSET
    """Pairs per optimizer step. Default: 4 for each rank, at the run's first start."""
    per_device_train_batch_size: int = 1
    """Times the next flag and the ranks: the default of --global-batch-size."""
    gradient_accumulation_steps: int = 4
    """Only a factor of that default. --micro-batch-tokens decides the passes."""
    logging_epochs: float = 0
    """Where --log-every is not given. 0: every step."""
    eval_epochs: float = 0.1
    """Where --eval-every is not given. 0: only after the last step."""
    save_epochs: float = 0.25
    """Where --save-every is not given. 0: only by the clock."""

    lora_enable: HiddenSwitch = None
    """False: --lora-rank 0."""
    use_special_tokens: HiddenSwitch = None
    """train.sh's way to choose --reward-token special."""
    bf16: HiddenSwitch = None
    """train.sh's spelling of --precision."""
    torch_dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """train.sh's spelling of --precision."""
    lr_scheduler_type: Literal["constant_with_warmup", "constant", "linear", "cosine"] | None = None
    """train.sh's spelling of --lr-schedule."""
    eval_strategy: Literal["steps", "epoch", "no"] = "steps"
    """train.sh's way to validate each epoch, or not at all."""
    deepspeed: str | None = None
    """Accepted and unused."""
    per_device_eval_batch_size: int | None = None
    """Accepted and unused."""
    save_full_model: bool = False
    """Accepted and unused."""
    local_rank: int = 0
    """Accepted and unused."""
    template: tyro.conf.Suppress[list[str] | None] = None  # so that a checkpoint can be exported without --prompts

    flag_aliases: ClassVar[Mapping[str, str]] = {
        "model_name_or_path": "load",
        "output_dir": "save",
        "meta_data": "data_path",
        "meta_data_test": "val_path",
        "lora_r": "lora_rank",
        "learning_rate": "lr",
        "num_train_epochs": "epochs",
        "max_steps": "train_iters",
        "max_grad_norm": "clip_grad",
        "gradient_checkpointing": "recompute",
        "dataloader_num_workers": "num_workers",
    }
    leave_results_alone = CommonFlags.leave_results_alone | {
        *("base_model", "checkpoint_step", "prompts", "template", "mm_data", "mm_model", "max_length"),
        *("frame_cache_gib", "per_device_train_batch_size", "gradient_accumulation_steps", "val_max_samples"),
        *("logging_epochs", "eval_epochs", "save_epochs", "eval_strategy", "per_device_eval_batch_size"),
        *("deepspeed", "save_full_model", "local_rank"),
        *("lora_enable", "use_special_tokens", "bf16", "torch_dtype", "lr_scheduler_type"),
    }

    def other_defaults(self, given: set[str]) -> dict[str, Any]:
        implied = (read_data_json(self.mm_data) if self.mm_data else {}) | (
            read_model_json(self.mm_model) if self.mm_model else {}
        )
        if "fps" in given:
            implied.pop("num_frames", None)
        flags = vars(self) | {name: value for name, value in implied.items() if name not in given}
        if flags["lora_enable"] is False:
            implied["lora_rank"] = 0
            given -= {"lora_rank"} if "lora_enable" in given else set()  # train.sh always gives a rank
        if flags["use_special_tokens"] is not None and ("use_special_tokens" in given or "reward_token" not in given):
            pooling = flags["reward_token"] if flags["reward_token"] in ("last", "mean") else "last"
            implied["reward_token"] = "special" if flags["use_special_tokens"] else pooling
            given -= {"reward_token"}
        if self.bf16 is not None or self.torch_dtype != "auto":
            implied["precision"] = "bf16" if self.bf16 or self.torch_dtype == "bfloat16" else "fp32"
        if self.lr_scheduler_type:
            implied["lr_schedule"] = self.lr_scheduler_type.removesuffix("_with_warmup")
        if self.lr_scheduler_type == "constant":  # transformers' has no warm-up
            implied["warmup_ratio"] = 0.0
            given -= {"warmup_ratio"}
        if self.eval_strategy != "steps":
            implied |= (
                {"eval_epochs": 1.0} if self.eval_strategy == "epoch" else {"val_path": None, "val_fraction": 0.0}
            )
            given -= {"eval_epochs", *["val_path"] * (self.eval_strategy == "no")}
        intervals = {"log_every": "logging_epochs", "eval_every": "eval_epochs", "save_every": "save_epochs"}
        implied |= {in_epochs: 0.0 for in_steps, in_epochs in intervals.items() if in_steps in given}
        if self.deepspeed:
            notify("note: --deepspeed is not read. FSDP shards the model.")
        return implied

    def validate(self) -> None:
        if self.train_iters is None and self.epochs is None:
            self.epochs = 3
        super().validate()
        self.require_range(1, math.inf, "per_device_train_batch_size", "gradient_accumulation_steps", "max_length")
        self.require_range(1, math.inf, "max_samples", "val_max_samples")
        self.require_range(0, math.inf, "logging_epochs", "eval_epochs", "save_epochs", "frame_cache_gib")
        self.require_range(0, 1, "val_fraction")
        # train.sh gives one string in Python's spelling of a list.
        self.lora_namespan_exclude = tuple(re.findall(r"[\w.]+", " ".join(self.lora_namespan_exclude)))

    @property
    def has_validation(self) -> bool:
        return super().has_validation or self.val_fraction > 0

    def settled(self, settings: RewardSettings, earlier_lora: Mapping[str, Any]) -> Self:
        """With what was left unset filled in, so that run.json records the values that were used."""
        defaults = DEFAULT_LORA | {name: value for name, value in earlier_lora.items() if value is not None}
        if not defaults["lora_rank"] and self.lora_enable:
            defaults["lora_rank"] = DEFAULT_LORA["lora_rank"]
        rank = defaults["lora_rank"] if self.lora_rank is None else self.lora_rank
        if rank != earlier_lora.get("lora_rank") or "lora_alpha" not in defaults:
            defaults["lora_alpha"] = 2.0 * rank
        lora: Any = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **lora, **{name: value for name, value in vars(settings).items() if name != "tokens"})

    def set_intervals(self, pairs: int) -> None:
        def steps(epochs: float) -> int:
            return math.ceil(epochs * math.ceil(pairs / self.global_batch_size))

        if not self.dry_run:
            self.eval_every, self.save_every = (
                self.eval_every or steps(self.eval_epochs),
                self.save_every or steps(self.save_epochs),
            )
            self.log_every = self.log_every if self.log_every > 1 else max(1, steps(self.logging_epochs))
