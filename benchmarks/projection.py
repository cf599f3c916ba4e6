"""Project each recipe's memory and communication at full size, without a GPU.

    python -m benchmarks.projection
    python -m benchmarks.projection --recipes ming --lora-ranks 64 --recompute

One micro-batch runs forward and backward on the meta device, and the tensors alive at the worst moment are
added up. The model is then sharded under a fake process group. Blocks are not compiled, which errs on the high
side. Kernels' workspaces and the allocator's fragmentation are not counted.
"""

import tempfile
import weakref
from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.full_size import JOBS, Job, first_output
from common.command_line import parse_flags
from common.flags import CommonFlags
from common.loader import to_device
from common.sharding import local_rows, shard
from common.tuning import tune_blocks
from common.world import World, join_world

RANKS_PER_NODE, PEAK_FLOPS = 8, 989e12


@dataclass
class Config:
    recipes: tuple[str, ...] = tuple(JOBS)
    lora_ranks: tuple[int, ...] = (0, 64)
    """0 trains the weights themselves."""
    recompute: bool = False
    mfu: float = 0.45
    """Assumed, of one H100 alone."""
    node_gb_per_s: float = 300
    """Assumed bus bandwidth of a collective within a node."""
    network_gb_per_s: float = 160
    """The same across nodes, for all of a node's ranks together."""


class Pass(NamedTuple):
    activation_bytes: int
    flops: float
    gathered_weights: int  # over the forward and the backward pass
    reduced_weights: int


class NewTensorBytes(TorchDispatchMode):
    """The peak size of the tensors made inside it. (torch's own tracker fails on frozen weights.)"""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {id(arg.untyped_storage()) for arg in args if isinstance(arg, torch.Tensor)}
        for output in result if isinstance(result, tuple | list) else [result]:
            if isinstance(output, torch.Tensor) and id(storage := output.untyped_storage()) not in given:
                self.alive[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def count(module: nn.Module, trained_only: bool = False) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad or not trained_only)


def weights_communicated(model: Any, with_backward: Container[nn.Module]) -> tuple[int, int]:
    """Gathered and reduced in one pass. A block is gathered again for its backward pass; the root is not."""
    return count(model) + sum(count(block) for block in model.blocks if block in with_backward), count(model, True)


def rehearse(job: Job, cfg: CommonFlags) -> Pass:
    model, meta, with_backward = job.build(), torch.device("meta"), set()
    flops = job.count_flops(model, job.batch)
    tune_blocks([*model.blocks, *filter(None, [getattr(model, "target_log_probs", None)])], cfg, meta)
    model.to(meta, torch.bfloat16)
    for parameter in model.parameters():  # FSDP moves each block's gradients out as soon as they exist
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    for block in model.blocks:
        block.register_forward_hook(lambda one, _, out: with_backward.update([one] * first_output(out).requires_grad))
    batch, tracker = to_device(job.batch, meta), NewTensorBytes()
    with patch("common.attention.has_varlen_kernel", lambda query: True), tracker:
        first_output(model(batch)).sum().backward()
    return Pass(tracker.peak, flops, *weights_communicated(model, with_backward))


@contextmanager
def fake_world(like: World, size: int) -> Iterator[World]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=size)
    yield replace(like, size=size, local_size=size, device=torch.device("cpu"))
    dist.destroy_process_group()


def peak_bytes(job: Job, one_pass: Pass, world: World) -> float:
    """On rank 0, whose slices are the largest."""
    model = job.build()
    whole, blocks = count(model), sorted(model.blocks, key=count)
    root, root_trained = (count(model, only) - sum(count(block, only) for block in blocks) for only in (False, True))
    # The root and two blocks in bf16; and float32 gradients, of one unit on their way out and of the one before.
    buffers = 2 * (root + 2 * count(blocks[-1])) + 8 * max(root_trained, *(count(block, True) for block in blocks))
    with patch("common.sharding.allocate"):
        shard(model, model.blocks, CommonFlags(precision="bf16"), world)
    state = sum(local_rows(p)[0].numel() * (16 if p.requires_grad else 2) for p in model.parameters())
    return state + max(buffers + one_pass.activation_bytes, (2 * whole + job.cache_bytes) * bool(job.cache_bytes))


def communication(job: Job, one_pass: Pass, whole: int, ranks: int, shards: int, cfg: Config) -> tuple[float, float]:
    """Bytes that a rank receives in a step of one pass, and the seconds that takes."""
    gathered = 2 * (one_pass.gathered_weights + whole * bool(job.cache_bytes))
    sharded, replicas = (gathered + 4 * one_pass.reduced_weights) * (shards - 1) / shards, ranks // shards
    replicated = 2 * 4 * one_pass.reduced_weights / shards * (replicas - 1) / replicas
    seconds = sharded / (cfg.node_gb_per_s if shards <= RANKS_PER_NODE else cfg.network_gb_per_s)
    return sharded + replicated, (seconds + replicated * RANKS_PER_NODE / cfg.network_gb_per_s) / 1e9


def main(cfg: Config, scratch: Path) -> None:
    jobs = {}
    with join_world() as world:
        for recipe, rank in ((recipe, rank) for recipe in cfg.recipes for rank in cfg.lora_ranks):
            flags = CommonFlags(lora_rank=rank, recompute=cfg.recompute, cache_dir=scratch, num_workers=0)
            (folder := scratch / f"{recipe}-{rank}").mkdir()
            job = JOBS[recipe](folder, flags, world)
            jobs[f"{recipe}, {f'LoRA {rank}' if rank else 'full'}"] = job, rehearse(job, flags)

    print("| Job | Tokens | GiB on 1, 8, 64 ranks | GB received, efficiency: 8 ranks | 64 | 64, sharded within nodes |")
    for name, (job, one_pass) in jobs.items():
        peaks, cells, whole = [], [], count(job.build())
        for ranks in (1, 8, 64):
            with fake_world(world, ranks) as fake:
                peaks.append(f"{peak_bytes(job, one_pass, fake) / 2**30:.0f}")
        computing = one_pass.flops / cfg.mfu / PEAK_FLOPS
        for ranks, shards in ((8, 8), (64, 64), (64, 8)):
            size, seconds = communication(job, one_pass, whole, ranks, shards, cfg)
            cells.append(
                f"{size / 1e9:.0f}, {computing / (computing + seconds):.0%} to {min(1, computing / seconds):.0%}"
            )
        print(f"| {name} | {job.tokens:,} | {', '.join(peaks)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(parse_flags(Config, __doc__), Path(scratch))
