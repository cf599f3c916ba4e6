"""Time guided picture generation on a random Chameleon, beside a plain transformers loop.

python -m benchmarks.anole_generation                # Chameleon-7B on one GPU; 14 GB of disk
python -m benchmarks.anole_generation --size tiny    # any CPU
"""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import ChameleonForConditionalGeneration

from benchmarks.anole import WORKLOADS
from common.command_line import parse_flags
from common.distributed.world import pick_device
from common.errors import UserError, exit_on_user_error
from common.flags import compute_dtype
from common.reporting.speed import wait_for
from recipes.anole.generate import load_model
from recipes.anole.generation import Generator, Sampling, guide
from recipes.anole.layouts import open_source
from recipes.anole.random_model import write_random_model
from recipes.anole.vocabulary import Vocabulary


@dataclass
class Config:
    size: Literal["full", "tiny"] = "full"
    pictures: int = 4


@torch.no_grad()
def plain_loop(model: Any, contexts: list[list[int]], v: Vocabulary) -> list[list[int]]:
    """Both branches in one left-padded batch, on transformers' growing cache. Greedy."""
    rows = [[*ids, v.boi] for ids in contexts] + [[v.bos, v.boi]] * len(contexts)
    longest, picked = max(map(len, rows)), []
    past: dict[str, Any] = {}
    ids = torch.tensor([[v.bos] * (longest - len(row)) + row for row in rows], device=model.device)
    mask = torch.tensor([[0] * (longest - len(row)) + [1] * len(row) for row in rows], device=model.device)
    for _ in range(v.codes_per_image):
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.size(1) :]
        output = model.model(ids, attention_mask=mask, position_ids=positions, use_cache=True, **past)
        past = {name: value for name, value in output.items() if name in ("past_key_values", "cache")}
        whole, nothing = model.lm_head(output.last_hidden_state[:, -1])[:, v.first_code : v.eoi].float().chunk(2)
        picked.append(guide(whole, nothing, nothing, Sampling()).argmax(-1) + v.first_code)
        ids, mask = picked[-1].repeat(2)[:, None], torch.cat([mask, mask[:, -1:]], dim=1)
    return torch.stack(picked, dim=1).tolist()


def timed(work: Callable[[], list[list[int]]], device: torch.device) -> tuple[float, list[list[int]]]:
    """The second of two calls."""
    work()
    wait_for(device)
    started, codes = time.perf_counter(), work()
    return time.perf_counter() - started, codes


def main(cfg: Config, folder: Path) -> None:
    device, workload = pick_device(), WORKLOADS[cfg.size]
    if cfg.size == "full" and device.type != "cuda":
        raise UserError("--size full needs a CUDA GPU. Use --size tiny here.")
    sizes = workload.sizes | ({"num_hidden_layers": 32} if cfg.size == "full" else {})
    write_random_model(folder, [], sizes, workload.vqgan, {}, device.type)
    source = open_source(folder)
    v, generator = source.vocabulary, Generator(load_model(source, device), Sampling(greedy=True))
    contexts = [[v.bos, *v.text_ids[n : n + 20]] for n in range(cfg.pictures)]
    stock = ChameleonForConditionalGeneration.from_pretrained(folder, dtype=compute_dtype("auto", device)).to(device)

    ours, codes = timed(lambda: generator.images(contexts, range(cfg.pictures)), device)
    plain, plain_codes = timed(lambda: plain_loop(stock, contexts, v), device)
    print(f"ms a token: ours {1000 * ours / v.codes_per_image:.2f}, plain {1000 * plain / v.codes_per_image:.2f}")
    print(f"Ours is {plain / ours:.2f}x the plain loop.")
    if device.type == "cpu" and codes != plain_codes:  # in bf16, one rounding changes all that follows
        raise UserError("the two drew different pictures, so they did not do the same work.")


if __name__ == "__main__":
    with exit_on_user_error(), tempfile.TemporaryDirectory() as scratch:
        main(parse_flags(Config, __doc__), Path(scratch, "model"))
