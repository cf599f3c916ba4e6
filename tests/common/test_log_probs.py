import pytest
import torch

from common import log_probs


@pytest.mark.parametrize("count", [0, 1, 2, 3, 11])
def test_chunks_give_the_whole_results(monkeypatch, count):
    monkeypatch.setattr(log_probs, "CHUNK_LOGITS", 10)
    torch.manual_seed(0)
    inputs = torch.randn(count, 4, requires_grad=True), torch.randn(7, 4, requires_grad=True)
    targets = torch.randint(7, (count,))
    actual = log_probs.TargetLogProbs().in_chunks(*inputs, targets)
    expected = (inputs[0] @ inputs[1].T).log_softmax(-1)[torch.arange(count), targets]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), inputs) for output in (actual, expected)))
