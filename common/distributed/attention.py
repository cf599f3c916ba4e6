"""Attention over samples packed into one row, for our models and for transformers' own."""

import inspect
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import varlen
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from common.distributed import fallbacks, npu

# Set this as a config's `_attn_implementation` after building the model. transformers' vision
# towers hand over a whole packed row only to a function whose name contains "flash".
PACKED_ATTENTION = "packed_flash"

# torch 2.11 takes fewer key heads than query heads as they come; later releases want to be told.
_GROUPED_QUERY = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}

# Releases after 2.11 send attention that is not causal to cuDNN, which builds a plan for each new shape
# (42 to 70 ms, by pytorch/pytorch#191576). Our shapes change with every pass. torch has no switch for this.
varlen._should_use_cudnn = lambda device_index: False  # type: ignore[assignment]


def sample_boundaries(lengths: Sequence[int]) -> Tensor:
    """(samples + 1,): where each sample starts, then the row's length."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


class SharedKeys(NamedTuple):
    """For samples that go on from a prefix which the row holds once. Each one's keys end with its own."""

    rows: Tensor  # (keys,): the row's positions, sample by sample
    boundaries: Tensor  # (samples + 1,), within `rows`
    longest: int


def packed_attention(
    module: nn.Module,
    query: Tensor,  # (1, heads, tokens, head size)
    key: Tensor,  # (1, key heads, tokens, head size), like `value`
    value: Tensor,
    attention_mask: None = None,
    *,
    cu_seq_lens_q: Tensor,  # from `sample_boundaries`
    max_length_q: int,
    scaling: float | None = None,
    is_causal: bool = True,
    sliding_window: int | None = None,
    dropout: float = 0.0,
    key_value_cache: Any = None,  # a KeyValueCache of recipes/shared/decoding.py
    shared_keys: SharedKeys | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """(1, tokens, heads, head size). No token sees another sample. The names are transformers'.

    With a `key_value_cache`, the first row holds the prompts, and each later one equally many tokens of each.
    """
    if key_value_cache is not None:
        if key_value_cache.has_prompts:
            return key_value_cache.attend(module, query, key, value, scaling, sliding_window), None
        key_value_cache.store_prompts(module, key, value)

    key_boundaries, most_keys = cu_seq_lens_q, max_length_q
    if shared_keys is not None:
        key, value = (x.index_select(2, shared_keys.rows) for x in (key, value))
        key_boundaries, most_keys = shared_keys.boundaries, shared_keys.longest

    on_npu = has_npu_kernel(query) and not sliding_window and shared_keys is None
    if dropout or not (on_npu or has_varlen_kernel(query)):
        boundaries = cu_seq_lens_q, key_boundaries
        return _per_sample(query, key, value, *boundaries, scaling, is_causal, sliding_window, dropout), None
    # Each becomes (tokens, heads, size). The backward pass of `x[0]` would copy each gradient once more.
    query, key, value = (x.squeeze(0).transpose(0, 1).contiguous() for x in (query, key, value))
    if on_npu:
        scale = scaling or query.size(-1) ** -0.5
        return npu.fused_attention(query, key, value, cu_seq_lens_q, scale, is_causal)[None], None
    window = (sliding_window - 1 if sliding_window else -1, 0) if is_causal else (-1, -1)
    options: dict[str, Any] = _GROUPED_QUERY if key.size(1) != query.size(1) else {}
    # With more keys than queries, the flash kernel aligns its causal mask at the last of each.
    packing = (cu_seq_lens_q, key_boundaries, max_length_q, most_keys)
    attended: Any = varlen_attn(query, key, value, *packing, scale=scaling, window_size=window, **options)
    return attended[None], None


def has_npu_kernel(query: Tensor) -> bool:
    return query.device.type == "npu"


def has_varlen_kernel(query: Tensor) -> bool:
    return _why_no_varlen_kernel(query) is None


def _why_no_varlen_kernel(query: Tensor) -> str | None:
    if not (query.is_cuda or query.is_meta):  # in a projection of memory, the meta device stands for a GPU
        return f"that kernel needs CUDA, and the device is {query.device.type}"
    if query.dtype != torch.bfloat16:
        return "that kernel needs --precision bf16"
    if query.size(-1) % 8 != 0 or query.size(-1) > 256:
        return "that kernel needs a head size that is a multiple of 8, up to 256"
    return None


def _split_samples(x: Tensor, boundaries: Tensor) -> Sequence[Tensor]:
    if boundaries.is_meta:  # a projection of memory has no values, so it takes the samples to be equally long
        return x.tensor_split(len(boundaries) - 1, dim=2)
    return x.split(boundaries.diff().tolist(), dim=2)


@torch.compiler.disable  # it would be compiled anew for every set of lengths
def _per_sample(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Tensor,
    key_boundaries: Tensor,
    scale: float | None,
    is_causal: bool,
    sliding_window: int | None,
    dropout: float,
) -> Tensor:
    fallbacks.note("sdpa", _why_no_varlen_kernel(query) or "the model has attention dropout")
    queries, outputs = _split_samples(query, boundaries), []
    keys, values = _split_samples(key, key_boundaries), _split_samples(value, key_boundaries)
    for q, k, v in zip(queries, keys, values, strict=True):
        mask, prefix = None, k.size(2) - q.size(2)
        if is_causal and (prefix or (sliding_window and k.size(2) > sliding_window)):
            mask = q.new_ones(q.size(2), k.size(2), dtype=torch.bool).tril(prefix)
            mask = mask.triu(prefix + 1 - sliding_window) if sliding_window else mask
        output = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=is_causal and mask is None, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(1, 2))
    return torch.cat(outputs, dim=1)


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
