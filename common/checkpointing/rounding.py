"""Rounding trained weights to the type of their files, without losing updates that are smaller than its steps."""

import zlib

import torch
from torch import Tensor

NUMBERS_AT_ONCE = 2**18  # they stay in a CPU's cache


def round_stochastically(weights: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Each weight goes to one of its two neighbours in `dtype`, with the odds that keep its expected value.

    The nearest one is often the starting weight again. The draws depend on `name` alone, so an export can be repeated.
    """
    generator, rounded = torch.Generator().manual_seed(zlib.crc32(name.encode())), []
    for exact in weights.flatten().split(NUMBERS_AT_ONCE):
        nearest = exact.to(dtype)
        error = exact - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.sign().to(dtype)))
        chance_of_other = error / (other.float() - nearest)
        draws = torch.rand(len(exact), generator=generator).to(exact.device)  # the same on any device
        rounded.append(other.where(draws < chance_of_other, nearest))
    return torch.cat(rounded).view(weights.shape)
