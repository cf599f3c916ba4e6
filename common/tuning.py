"""Compiling blocks and recomputing their activations."""

import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from common.flags import CommonFlags


def tune_blocks(blocks: Iterable[nn.Module], cfg: CommonFlags, device: torch.device) -> None:
    """Apply --recompute, --no-compile and --deterministic.

    Only `forward` is replaced, so parameters keep their names and FSDP's hooks stay outside the graph.
    """
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if should_compile(cfg, device):
        # Graphs are tied to the thread count, and the thread that recomputes inherits the 1 that
        # the loader's pinning thread sets. With another count here, each block would compile twice.
        torch.set_num_threads(1)
    for block in blocks:
        if should_compile(cfg, device):
            block.forward = _compile_for_any_length(block.forward)
        if cfg.recompute:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def _compile_for_any_length(forward: Callable[..., Any]) -> Callable[..., Any]:
    """One graph serves every packed length, so no row needs padding. Widths stay fixed."""
    keep_compile_caches_on_the_node()
    # transformers' blocks share one wrapper function, whose graphs all count against one limit of 8.
    torch._dynamo.config.recompile_limit = 32
    torch._dynamo.config.specialize_float = True  # or each epsilon is traced as a variable, and then again
    compiled = torch.compile(forward, dynamic=True)

    def run(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            for tensor in value if isinstance(value, tuple) else (value,):
                if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.ndim > 1:
                    torch._dynamo.mark_static(tensor, tensor.ndim - 1)
        return compiled(*args, **kwargs)

    return run


def should_compile(cfg: CommonFlags, device: torch.device) -> bool:
    return device.type == "cuda" and not cfg.no_compile


def keep_compile_caches_on_the_node() -> None:
    """By default they follow TMPDIR and HOME, which clusters often share, and nodes then trip over each other."""
    chosen = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR", ""))
    is_torchs_default = chosen.parent == Path(tempfile.gettempdir()) and chosen.name.startswith("torchinductor_")
    if chosen == Path() or is_torchs_default:  # importing torch.compile sets the variable
        chosen = Path(os.environ.get("SLURM_TMPDIR", "/tmp"), f"torchinductor_{os.getuid()}")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(chosen)
    os.environ.setdefault("TRITON_CACHE_DIR", str(chosen / "triton"))
