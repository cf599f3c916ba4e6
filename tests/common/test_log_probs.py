import pytest
import torch

from common.reporting.byte_counting import NewTensorBytes
from recipes.shared import log_probs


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


@pytest.mark.parametrize("head_trains", [True, False])
def test_recomputed_chunks_take_any_weight_for_each_token(monkeypatch, head_trains):
    monkeypatch.setattr(log_probs, "CHUNK_LOGITS", 30)
    monkeypatch.setattr(log_probs, "MOST_LOGITS_KEPT", 0)
    torch.manual_seed(0)
    hidden, head = torch.randn(23, 4, requires_grad=True), torch.randn(7, 4, requires_grad=head_trains)
    targets, weights = torch.randint(7, (23,)), torch.randn(23)
    actual = log_probs.TargetLogProbs().in_chunks(hidden, head, targets)
    expected = (hidden @ head.T).log_softmax(-1)[torch.arange(23), targets]
    losses = [(weights * (1 - one.exp()) ** 2 * one).sum() for one in (actual, expected)]  # a focal loss
    torch.testing.assert_close(*(torch.autograd.grad(loss, [hidden, head][: 1 + head_trains]) for loss in losses))


@pytest.mark.parametrize("count", [447, 448, 3579, 12000])  # the most that are kept, one more, and one whole chunk
def test_little_is_kept_for_the_backward_pass(count):
    hidden, head = (torch.empty(rows, 2048, device="meta", requires_grad=True) for rows in (count, 150_000))
    with NewTensorBytes() as tracker:
        result = log_probs.TargetLogProbs().in_chunks(hidden, head, torch.zeros(count, dtype=torch.long, device="meta"))
    assert result.requires_grad and tracker.alive < 0.3 * 2**30
