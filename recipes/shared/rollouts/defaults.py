"""Defaults that one flag implies for another, in both GRPO scripts."""

from typing import Any

from common.checkpointing.run import flags_at_first_start


def as_begun(cfg: Any, **defaults: Any) -> dict[str, Any]:
    """These defaults for a new run. One that resumes keeps the values that it began with."""
    earlier = flags_at_first_start(cfg)
    return defaults if earlier is None else {name: earlier[name] for name in defaults if name in earlier}


def implied_by_loss_type(cfg: Any) -> dict[str, Any]:
    """Dr. GRPO divides by no standard deviation."""
    return as_begun(cfg, scale_rewards="none") if cfg.loss_type == "dr_grpo" else {}
