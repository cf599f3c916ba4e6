"""Project the GPU memory of a benchmark workload without a GPU.

    python -m benchmarks.ming_memory --size lora-80gb

Runs the step's fullest micro-batch, forward and backward, on the meta device, and adds up the
tensors alive at the worst moment. The blocks are not compiled, which errs on the high side.
Kernels' workspaces and the allocator's fragmentation are not counted.
"""

import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.ming import WORKLOADS, write_workload
from common.flags import parse_flags
from common.loader import to_device
from common.model_folder import ModelFolder
from common.packing import plan_passes
from common.tuning import tune_blocks
from common.world import World, join_world
from recipes.ming.data import ChatData
from recipes.ming.families import build_model
from train_ming_fsdp import Config as TrainingConfig


@dataclass
class Config:
    size: Literal["full", "tiny", "lora-80gb"] = "lora-80gb"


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


def project(size: str, folder: Path, world: World) -> dict[str, float]:
    """Bytes on one device, by use."""
    workload, meta = WORKLOADS[size], torch.device("meta")
    write_workload(workload, folder)
    cfg = parse_flags(
        TrainingConfig, args=["--demo", "--save", str(folder), "--cache-dir", str(folder), *workload.flags]
    )
    model, chat = build_model(ModelFolder(folder / "model"), folder / "model")
    model.choose_what_trains(cfg.rates(), cfg)
    tune_blocks([*model.blocks, model.target_log_probs], cfg, meta)
    model.to(meta, torch.bfloat16)

    data = ChatData(folder / "data.jsonl", chat, size, cfg, world, max_length=cfg.seq_length)
    ((samples,), *_) = plan_passes(data.lengths, 1, workload.micro_batch_tokens, None)
    batch, tracker = to_device(data.collate([data.load(one) for one in samples], samples), meta), NewTensorBytes()
    for parameter in model.parameters():  # FSDP moves each block's gradients out as soon as they exist
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    with patch("common.attention.has_varlen_kernel", lambda query: True), tracker:
        model(batch).log_probs.sum().backward()

    def count(module: torch.nn.Module, trained_only: bool = False) -> int:
        return sum(p.numel() for p in module.parameters() if p.requires_grad or not trained_only)

    root, layer = count(model) - sum(map(count, model.blocks)), model.parts.layers[0]
    return {
        "weights, gradients and optimizer": 2 * count(model) + 14 * count(model, trained_only=True),
        "FSDP: the root and two layers in bf16": 2 * (root + 2 * count(layer)),
        "FSDP: two float32 gradient buffers": 8 * count(layer, trained_only=True),
        f"activations of {len(batch.input_ids):,} tokens": tracker.peak,
    }


if __name__ == "__main__":
    with join_world() as world, tempfile.TemporaryDirectory() as scratch:
        uses = project(parse_flags(Config, __doc__).size, Path(scratch), world)
        for use, size in (*uses.items(), ("projected peak", sum(uses.values()))):
            print(f"{size / 2**30:6.1f} GiB  {use}")
