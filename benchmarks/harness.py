"""What every recipe's benchmark does alike: start the programs, and time a baseline's steps."""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from common.flags import CommonFlags, compute_dtype
from common.metrics import Metrics, read_metrics
from common.speed import StepTimer
from common.world import World

ROOT = Path(__file__).parent.parent
LR = 5e-6

Steps = dict[str, list[dict[str, Any]]]  # each program's rows of metrics


def run_programs(script: str, baselines: str, steps: Mapping[str, int], folder: Path, flags: Sequence[Any]) -> Steps:
    """On `folder`'s model and data.jsonl. Each has a process of its own, so that its peak memory is its own."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    rows = {}
    for name, count in steps.items():
        command: list[Any] = [sys.executable, *([ROOT / script] if name == "ours" else ["-m", baselines, name])]
        command += ["--load", folder / "model", "--data-path", folder / "data.jsonl", "--save", folder / name]
        command += ["--cache-dir", folder, "--train-iters", count + 1, "--stop-after", count]
        command += ["--lr", LR, "--lr-schedule", "constant", "--warmup-ratio", 0, *flags]
        print(f"--- {name}", flush=True)
        _run_until(command, last_line=f"step {count}/")
        rows[name] = read_metrics(folder / name)
    return rows


def _run_until(command: list[Any], last_line: str) -> None:
    """End the program after its last step: a checkpoint would only take time and disk."""
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, text=True) as program:
        for line in program.stdout or []:
            print(line, end="", flush=True)
            if line.startswith(last_line):
                program.kill()
                return
    raise subprocess.CalledProcessError(program.returncode, program.args)


def time_baseline(
    model: Any, batches: Sequence[Any], is_stock: bool, cfg: CommonFlags, world: World, blocks: Sequence[nn.Module] = ()
) -> None:
    """`model(batch)` is the summed loss. Every step takes all the batches, which are on the device already."""
    mesh = init_device_mesh(world.device.type, (1,))
    policy = MixedPrecisionPolicy(compute_dtype(cfg.precision, world.device), torch.float32, cast_forward_inputs=False)
    for module in (*(blocks or model.model.layers), model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, cfg.lr, weight_decay=cfg.weight_decay, fused=is_stock or None)
    targets, tokens = sum(len(batch.target_ids) for batch in batches), sum(sum(batch.lengths) for batch in batches)

    cfg.save.mkdir()
    steps = range(1, (cfg.stop_after or 1) + 1)
    metrics, timer = Metrics(cfg.save, cfg, steps, world), StepTimer(world)
    for step in timer.watch(steps):
        total = torch.zeros((), device=world.device)
        for batch in batches:
            loss = model(batch) / targets
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(trained, cfg.clip_grad)
        optimizer.step()
        optimizer.zero_grad()
        metrics.log(step, {"loss": total.item(), **timer.measure(tokens, flops=0)})
