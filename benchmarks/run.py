"""Time a recipe's real script beside its baselines, in one run, on the same samples.

python -m benchmarks.run ming --json ming.json              # one GPU; pip install -r benchmarks/requirements.txt
python -m benchmarks.run ming --size tiny                   # any CPU
python -m benchmarks.run ming --size lora-80gb              # does the whole model fit one GPU with LoRA?
"""

import importlib.util
import statistics
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import torch
import tyro

from benchmarks import anole, grpo_audio, ming, onegen, video_reward
from benchmarks.harness import run_programs
from common.command_line import parse_flags
from common.errors import UserError, exit_on_user_error
from common.files import write_json
from common.speed import peak_flops, wait_for
from common.world import pick_device

RECIPES: dict[str, Any] = {
    one.__name__.rpartition(".")[2]: one for one in (ming, anole, onegen, video_reward, grpo_audio)
}
FIRST_LOSS_TOLERANCE = {"cpu": 1e-4, "cuda": 5e-3}  # relative; float32 and bf16


@dataclass
class Config:
    recipe: tyro.conf.Positional[Literal["ming", "anole", "onegen", "video_reward", "grpo_audio"]]
    size: Literal["full", "tiny", "lora-80gb", "skewed", "images", "one-prompt", "every-weight"] = "full"
    """lora-80gb (which needs 40 GB of disk), skewed and images are Ming's. The last two are grpo_audio's."""
    json: Path | None = None
    """Where to write the results."""
    baselines: tuple[Literal["original", "stock", "compiled"], ...] = ("original", "stock", "compiled")
    """Which to run after ours, in this order."""
    minutes: float = 7.5
    """A baseline that is still running by then is stopped and left out."""
    scratch: Path | None = None
    """Where the random model goes for the time being. Default: the system's temporary folder."""


def matrix_product_flops(device: torch.device) -> float:
    """The yardstick on a device whose data sheet we do not have."""
    side, dtype = (1024, torch.float32) if device.type == "cpu" else (8192, torch.bfloat16)
    matrix, seconds = torch.randn(side, side, dtype=dtype, device=device), []
    for _ in range(10):
        wait_for(device)
        started = time.perf_counter()
        matrix @ matrix
        wait_for(device)
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def summarise(rows: list[dict[str, Any]], flops_per_token: float, peak: float) -> dict[str, Any]:
    """The first half of the steps is warm-up."""
    timed = rows[len(rows) // 2 :]
    rates = [row["tokens"] / row["step_s"] for row in timed]
    return {
        "tokens_per_s": statistics.median(rates),
        "mfu": statistics.median(rates) * flops_per_token / peak,
        "peak_gib": max(row["peak_gib"] for row in rows),
        "first_loss": rows[0]["loss"],
        "first_grad_norm": rows[0].get("grad_norm"),
        "first_step_s": rows[0]["step_s"],
        "start_s": rows[0]["start_s"],
        "data_wait_share": sum(row["data_wait_s"] for row in timed) / sum(row["step_s"] for row in timed),
        "timed_tokens_per_s": rates,
    }


def main(cfg: Config) -> None:
    device, deadline = pick_device(), time.monotonic() + 60 * cfg.minutes
    recipe = RECIPES[cfg.recipe]
    if cfg.size not in recipe.WORKLOADS:
        raise UserError(f"--size for {cfg.recipe} is one of: {', '.join(recipe.WORKLOADS)}.")
    if cfg.size != "tiny" and device.type != "cuda":
        raise UserError(f"--size {cfg.size} needs a CUDA GPU. Use --size tiny here.")
    if (
        cfg.size in ("full", "skewed")
        and cfg.recipe != "grpo_audio"
        and importlib.util.find_spec("liger_kernel") is None
    ):
        raise UserError("the stock baseline needs Liger: pip install -r benchmarks/requirements.txt")
    with tempfile.TemporaryDirectory(dir=cfg.scratch) as scratch:
        steps = run_programs(recipe.prepare(cfg.size, Path(scratch), device), Path(scratch), cfg.baselines, deadline)

    peak = peak_flops(device) or matrix_product_flops(device)
    flops_per_token = steps["ours"][-1]["flops"] / steps["ours"][-1]["tokens"]
    restart, failed = steps.pop("restart"), [name for name, rows in steps.items() if not rows]
    results = {name: summarise(rows, flops_per_token, peak) for name, rows in steps.items() if rows}
    results["ours"]["restart_s"] = restart[0]["start_s"]
    setting = {
        "recipe": cfg.recipe,
        "size": cfg.size,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "peak_tflops": peak / 1e12,
        "peak_source": "data sheet" if peak_flops(device) else "a timed matrix product",
        "versions": {name: version(name) for name in ("torch", "transformers")},
    }
    decoding = grpo_audio.decoding_speed(cfg.size, steps["ours"], device) if recipe is grpo_audio else {}
    results["ours"] |= decoding
    if cfg.json:
        write_json(cfg.json, results | setting)

    ours = results["ours"]
    print(f"\n{setting['device']}; MFU against {peak / 1e12:.3g} TFLOP/s, from {setting['peak_source']}")
    print(f"{'':10}{'tokens/s':>12}{'MFU':>8}{'peak GiB':>10}{'first loss':>12}{'ours is':>10}")
    for name, one in results.items():
        figures = f"{one['tokens_per_s']:12,.0f}{one['mfu']:8.1%}{one['peak_gib']:10.2f}{one['first_loss']:12.5f}"
        print(f"{name:10}{figures}{ours['tokens_per_s'] / one['tokens_per_s']:9.2f}x")
    if stock := [results[name]["tokens_per_s"] for name in ("stock", "compiled") if name in results]:
        print(f"Ours is {ours['tokens_per_s'] / max(stock):.2f}x the faster stock set-up.")
    print(f"It waited for data {ours['data_wait_share']:.1%} of the time.")
    print(
        f"Its first step ended after {ours['start_s']:.0f} s; with the caches filled, after {ours['restart_s']:.0f} s."
    )
    if failed:
        raise UserError(f"{' and '.join(failed)} failed; see the output above.")
    for name, value in decoding.items():
        print(f"{name}: {value:.3g}")
    # The loss of GRPO is zero whatever the work, and a norm of bf16 gradients is less exact than a loss.
    key, slack = ("first_grad_norm", 10) if recipe is grpo_audio else ("first_loss", 1)
    for name, one in results.items():
        if not abs(one[key] / ours[key] - 1) <= slack * FIRST_LOSS_TOLERANCE.get(device.type, 5e-3):
            raise UserError(f"the {key} of {name} differs from ours, so the two did not do the same work.")


if __name__ == "__main__":
    with exit_on_user_error():
        main(parse_flags(Config, __doc__))
