import copy

import pytest
import torch
from torch import nn

from common.cpu_products import multiply_in_float32


@pytest.mark.parametrize(("bias", "trains"), [(True, True), (False, True), (True, False)])
def test_the_results_are_exact_ones_rounded_once(bias, trains):
    torch.manual_seed(0)
    layer = nn.Linear(40, 24, bias=bias).bfloat16().requires_grad_(trains)
    exact, x, upstream = copy.deepcopy(layer).double(), torch.randn(2, 7, 40).bfloat16(), torch.randn(2, 7, 24)
    multiply_in_float32(layer)
    results = []
    for one in (layer, exact):
        leaf = x.to(one.weight.dtype).requires_grad_()
        output = one(leaf)
        inputs = [leaf, *(weight for weight in one.parameters() if trains)]
        results.append([output, *torch.autograd.grad(output, inputs, upstream.bfloat16().to(output))])
    for found, expected in zip(*results, strict=True):
        assert found.dtype == torch.bfloat16
        torch.testing.assert_close(found.double(), expected, rtol=2**-8, atol=1e-6)
