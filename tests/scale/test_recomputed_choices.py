"""A block that is recomputed keeps its first choice of experts, even if its router now makes another."""

from functools import partial

import pytest
import torch

from tests.cluster.helpers import in_turn, rank
from tests.ming.helpers import MODEL, RECORDS, assert_same_gradients, gradients_of, train, write_records
from tests.ming.test_further_families import samples_for


def _flip_in_recomputation():
    """On rank 0, the first token's last choice goes to its least likely expert."""
    topk = torch.topk

    def flipped(scores, k, dim=-1):
        choices = topk(scores, k, dim=dim).indices.clone()
        if rank() == 0 and torch._C._current_graph_task_id() != -1:  # within a backward pass
            choices[0, -1] = scores[0].argmin()
            print("a choice differs", flush=True)
        return torch.return_types.topk((scores.gather(dim, choices), choices))

    torch.topk = torch.Tensor.topk = flipped


def _train_flipping(save, *flags, probe, **options):
    result = train(save, *flags, probe=partial(in_turn, probe, _flip_in_recomputation), **options)
    assert "a choice differs" in result.output


@pytest.mark.parametrize(
    ("family", "processes"),
    [("ming", 2), *(pytest.param(*one, marks=pytest.mark.ci) for one in [("qwen3_moe", 1), ("gemma4_moe", 1)])],
)
def test_a_flipped_choice_changes_no_gradient(stock_model, tmp_path, family, processes):
    load, records = (MODEL, RECORDS) if family == "ming" else (stock_model(family), samples_for(family))
    options = {"load": load, "data": write_records(tmp_path / "data.jsonl", records), "processes": processes}
    flags = ("--expert-parallel", processes)
    found = gradients_of(tmp_path / "flipped", *flags, "--recompute", train=_train_flipping, **options)
    assert_same_gradients(found, gradients_of(tmp_path / "plain", *flags, **options), 1e-6)
