"""Project each recipe's memory and communication at full size, without a GPU.

    python -m benchmarks.projection
    python -m benchmarks.projection --recipes ming --lora-ranks 64 --recompute

The memory is what a script's --check projects, for one full micro-batch. The communication is counted from the
sizes of the sharded units.
"""

import tempfile
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.full_size import JOBS, Job, first_output
from common.command_line import parse_flags
from common.distributed.world import join_world
from common.flags import CommonFlags, DeviceFlags
from common.reporting.activation_memory import activation_bytes
from common.reporting.memory import GPUS_PER_NODE, count_weights, project_peak

PEAK_FLOPS = 989e12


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


def weights_communicated(model: Any, with_backward: Container[nn.Module]) -> tuple[int, int]:
    """Gathered and reduced in one pass. A block is gathered again for its backward pass; the root is not."""
    gathered_again = sum(count_weights(block) for block in model.blocks if block in with_backward)
    return count_weights(model) + gathered_again, count_weights(model, trained_only=True)


def rehearse(job: Job, cfg: CommonFlags) -> Pass:
    model, with_backward = job.build(), set()
    flops = job.count_flops(model, job.batch)
    torch.compiler.reset()  # or the graphs of earlier jobs would count against the limit of recompilations
    for block in model.blocks:
        block.register_forward_hook(lambda one, _, out: with_backward.update([one] * first_output(out).requires_grad))
    activations = activation_bytes(model, cfg, [job.batch], lambda batch: first_output(model(batch)).sum())
    return Pass(activations, flops, *weights_communicated(model, with_backward))


def communication(job: Job, one_pass: Pass, whole: int, ranks: int, shards: int, cfg: Config) -> tuple[float, float]:
    """Bytes that a rank receives in a step of one pass, and the seconds that takes."""
    gathered = 2 * (one_pass.gathered_weights + whole * bool(job.cache_bytes))
    sharded, replicas = (gathered + 4 * one_pass.reduced_weights) * (shards - 1) / shards, ranks // shards
    replicated = 2 * 4 * one_pass.reduced_weights / shards * (replicas - 1) / replicas
    seconds = sharded / (cfg.node_gb_per_s if shards <= GPUS_PER_NODE else cfg.network_gb_per_s)
    return sharded + replicated, (seconds + replicated * GPUS_PER_NODE / cfg.network_gb_per_s) / 1e9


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
        model, cells = job.build(), []
        whole, sizes = count_weights(model), (one_pass.activation_bytes, None, job.cache_bytes)
        peaks = [f"{project_peak(DeviceFlags(), ranks, model, *sizes).total / 2**30:.0f}" for ranks in (1, 8, 64)]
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
