"""For --check: the peak memory of each GPU, projected on a machine without one."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from common.distributed.world import World
from common.flags import CommonFlags, DeviceFlags, compute_dtype
from common.reporting.activation_memory import GPU, activation_bytes
from common.reporting.summaries import BYTES_PER_TRAINED_WEIGHT

GIB = 2**30
GPUS_PER_NODE = 8
SPARE_SHARE = 0.1  # of a card, for the CUDA context, NCCL, kernels' workspaces and fragmentation


class Peak(NamedTuple):
    """Bytes on rank 0, whose slices are the largest."""

    state: int  # weights, gradients and Adam's moments
    buffers: int  # whole weights in the compute type, and gradients on their way to other ranks
    activations: int
    decoding: int = 0  # the gathered model and the cache, which never exist together with the last two

    @property
    def total(self) -> int:
        return self.state + max(self.buffers + self.activations, self.decoding)


def report_peak(
    cfg: CommonFlags,
    world: World,
    model: nn.Module,
    batches: Sequence[Any],
    loss_of: Callable[[Any], Tensor],
    reference: nn.Module | None = None,
    cache_bytes: int = 0,
) -> None:
    """Print the peak over these batches. The model has no weights, and is of no use afterwards.

    Every rank must call this.
    `reference` is a frozen model held beside it, and `cache_bytes` is what decoding needs besides the weights.
    """

    def describe() -> str:
        try:
            activations = activation_bytes(model, cfg, batches, loss_of)
        except (RuntimeError, NotImplementedError) as error:  # an edited model or loss may need its tensors' values
            cause = str(error).strip().partition("\n")[0]
            return f"warning: the peak memory cannot be projected ({cause}). --dry-run measures it."
        devices = cfg.devices or world.size
        return _describe(project_peak(cfg, devices, model, activations, reference, cache_bytes), devices)

    world.print(world.on_main(describe))


def project_peak(
    cfg: DeviceFlags,
    devices: int,
    model: nn.Module,
    activations: int,
    reference: nn.Module | None = None,
    cache_bytes: int = 0,
) -> Peak:
    shards = min(devices, GPUS_PER_NODE) if cfg.shard_within_node else devices
    compute_bytes = compute_dtype(cfg.precision, GPU).itemsize
    weights = {*model.parameters(), *(reference or model).parameters()}
    state = 0
    for weight in weights:
        own_numbers = math.ceil(len(weight) / shards) * math.prod(weight.shape[1:])
        state += own_numbers * (BYTES_PER_TRAINED_WEIGHT if weight.requires_grad else compute_bytes)

    if devices == 1:  # without FSDP, only the trained weights are copied, and only to change their type
        whole_copy = compute_bytes * count_weights(model, trained_only=True) if compute_bytes < 4 else 0
        largest_gradient = 4 * max(weight.numel() for weight in weights if weight.requires_grad)
        buffers = whole_copy + largest_gradient
    else:
        whole_copy = compute_bytes * count_weights(model)
        buffers = _fsdp_buffers(model, compute_bytes)
        if reference is not None and reference is not model:  # its root stays gathered
            buffers += compute_bytes * _count_outside_blocks(reference)
    return Peak(state, buffers, activations, decoding=whole_copy + cache_bytes if cache_bytes else 0)


def _fsdp_buffers(model: Any, compute_bytes: int) -> int:
    # The root stays gathered. A block is there twice while it is copied out, and the next one is on its way.
    gathered = _count_outside_blocks(model) + 3 * max(count_weights(block) for block in model.blocks)
    root_gradients = _count_outside_blocks(model, trained_only=True)  # they wait for the end of the backward pass
    largest_gradients = max(root_gradients, *(count_weights(block, trained_only=True) for block in model.blocks))
    # Gradients are reduced in float32, one unit's while the next one's are gathered up.
    return compute_bytes * (gathered + root_gradients) + 2 * 4 * largest_gradients


def count_weights(module: nn.Module, trained_only: bool = False) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad or not trained_only)


def _count_outside_blocks(model: Any, trained_only: bool = False) -> int:
    return count_weights(model, trained_only) - sum(count_weights(block, trained_only) for block in model.blocks)


def _describe(peak: Peak, devices: int) -> str:
    place = "one GPU" if devices == 1 else f"each of {devices} GPUs"
    parts = {
        "Weights, gradients and optimizer": peak.state,
        "Activations of the heaviest pass": peak.activations,
        "Working copies of weights and gradients": peak.buffers,
        "While decoding, in place of the last two": peak.decoding,
    }
    lines = [f"Projected peak memory on {place}: {peak.total / GIB:.4g} GiB."]
    lines += [f"  {name}: {size / GIB:.3g} GiB" for name, size in parts.items() if size]
    card_gb = math.ceil(peak.total / (1 - SPARE_SHARE) / 1e9)
    lines.append(f"With {SPARE_SHARE:.0%} to spare, that needs cards of {card_gb} GB. Try other counts with --devices.")
    return "\n".join(lines)
