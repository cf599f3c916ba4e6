"""Checking the flags that change a model's layout against the ranks and the model, and setting them up."""

from dataclasses import replace
from typing import Any

import torch

from common.distributed import context_parallel
from common.distributed.exchange import GROUPS, divisors
from common.distributed.expert_parallel import check_expert_parallel
from common.distributed.float8 import check_float8, use_float8
from common.distributed.quantized import adapted_blocks, quantize_frozen
from common.distributed.world import World
from common.errors import UserError, counted
from common.flags import CommonFlags, DeviceFlags, common_flag, compute_dtype

GPUS_PER_NODE = 8  # what --check assumes


def with_shared_samples(world: World, cfg: CommonFlags) -> World:
    """The world in which --context-parallel neighbours are dealt the same samples. Every rank must call this."""
    sharing, ranks = common_flag(cfg, "context_parallel"), cfg.devices or world.size
    if sharing == 1:
        return world
    if ranks % sharing:
        remedy = "Give --devices to check another number." if cfg.check else "torchrun starts more."
        raise UserError(
            f"--context-parallel {sharing} must divide the job's {counted(ranks, 'rank')}, as these do: "
            f"{divisors(ranks)}. {remedy}"
        )
    if cfg.check:
        return replace(world, planned_sharing=sharing)
    GROUPS[context_parallel.GROUP] = world.new_group_among(torch.arange(ranks).view(-1, sharing).tolist())
    return replace(world, ranks_sharing_samples=sharing)


def check_layout(model: Any, cfg: CommonFlags, world: World) -> None:
    if (parts := common_flag(cfg, "expert_parallel")) > 1:
        in_a_node = min(cfg.devices, GPUS_PER_NODE) if cfg.devices else world.local_size
        check_expert_parallel(model, parts, in_a_node if cfg.shard_within_node else cfg.devices or world.size)
    if (sharing := common_flag(cfg, "context_parallel")) > 1:
        if not hasattr(model, "check_context_split"):
            raise UserError("this recipe's model cannot be split by --context-parallel, so that must be 1.")
        model.check_context_split(sharing)
    if common_flag(cfg, "float8"):
        check_float8(model.blocks, world.device)
    if common_flag(cfg, "quantize_frozen") and not adapted_blocks(model):
        raise UserError("--quantize-frozen applies to the blocks that LoRA adapts, so it needs --lora-rank.")


def lower_precision(model: Any, cfg: DeviceFlags, device: torch.device, policy: Any = None) -> None:
    """Apply --float8 and --quantize-frozen to a model without weights. A frozen reference is given its `policy`."""
    dtype = compute_dtype(cfg.precision, device)
    if common_flag(cfg, "float8"):
        use_float8(model, device, dtype, policy)
    if kind := common_flag(cfg, "quantize_frozen"):
        quantize_frozen(model, kind, dtype, adapted_blocks(policy or model))
