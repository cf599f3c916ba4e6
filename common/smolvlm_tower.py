"""SmolVLM's vision tower, with its tiles packed into one row so that one compiled graph serves any number of them."""

from typing import Any

import torch
from torch import Tensor, nn

from common.attention import packed_attention

CPU_ROWS_AT_ONCE = 1024


class PackedLayer(nn.Module):
    """The stock layer's weights. Its own `forward` does not pass the boundaries on to the attention function."""

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.self_attn, self.layer_norm1 = stock.self_attn, stock.layer_norm1
        self.mlp, self.layer_norm2 = stock.mlp, stock.layer_norm2

    def forward(self, x: Tensor, **packing: Any) -> Tensor:
        attention, normed = self.self_attn, self.layer_norm1(x)  # (1, patches, width)
        projections = (attention.q_proj, attention.k_proj, attention.v_proj)
        query, key, value = (one(normed).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2) for one in projections)
        dropout = attention.dropout if self.training else 0.0
        attended, _ = packed_attention(self, query, key, value, is_causal=False, dropout=dropout, **packing)
        x = x + attention.out_proj(attended.flatten(2))
        if x.is_cpu and not torch.compiler.is_compiling():
            # malloc takes a tensor of over 32 MiB from the system each time, and touching new pages is slow.
            return torch.cat([self._add_mlp(rows) for rows in x.split(CPU_ROWS_AT_ONCE, dim=1)], dim=1)
        return self._add_mlp(x)

    def _add_mlp(self, x: Tensor) -> Tensor:
        return x + self.mlp(self.layer_norm2(x))


def use_packed_path(tower: Any) -> Any:
    tower.encoder.layers = nn.ModuleList(map(PackedLayer, tower.encoder.layers))
    return tower


def encode(tower: Any, tiles: Tensor) -> Tensor:
    """(tiles, patches, width), from square tiles of one size (tiles, 3, side, side)."""
    side = tiles.size(-1) // tower.patch_size
    every_patch = tiles.new_ones(len(tiles), side, side, dtype=torch.bool)
    embedded = tower.embeddings(tiles.to(tower.post_layernorm.weight.dtype), every_patch)
    # As a view, it would make the first layer compile apart from the rest.
    x = embedded.flatten(0, 1)[None].clone(memory_format=torch.contiguous_format)  # (1, all patches, width)
    boundaries = side**2 * torch.arange(len(tiles) + 1, dtype=torch.int32, device=tiles.device)
    for layer in tower.encoder.layers:
        x = layer(x, cu_seq_lens_q=boundaries, max_length_q=side**2)
    return tower.post_layernorm(x).view(embedded.shape)
