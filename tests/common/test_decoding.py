import pytest
import torch
from torch import nn

from common import decoding
from common.attention import packed_attention, sample_boundaries


def attend(layer, tensors, lengths, window, cache=None):
    packing = {"cu_seq_lens_q": sample_boundaries(lengths), "max_length_q": max(lengths)}
    query, key, value = tensors.split([4, 2, 2], dim=1)
    return packed_attention(layer, query, key, value, **packing, sliding_window=window, key_value_cache=cache)[0][0]


@pytest.mark.parametrize("sees_every_slot", [False, True], ids=["eager", "as-in-a-graph"])
@pytest.mark.parametrize("window", [None, 3])
def test_branches_see_their_prompt_and_themselves(monkeypatch, window, sees_every_slot):
    monkeypatch.setattr(decoding, "uses_graphs", lambda device: sees_every_slot)
    torch.manual_seed(0)
    layer, lengths, steps = nn.Module(), [5, 2], 6
    prompts, cache = torch.randn(1, 8, sum(lengths), 4), decoding.KeyValueCache(lengths, 0, torch.device("cpu"))
    attend(layer, prompts, lengths, window, cache)
    cache.has_prompts = True
    for ways in (3, 1, 8):  # each finds what the one before has left
        branched, tokens, found = cache.branch(ways, steps), torch.randn(1, 8, 2 * ways, steps, 4), []
        for step in range(steps):
            found.append(attend(layer, tokens[:, :, :, step], lengths, window, branched))
            branched.advance()
        for sequence in range(2 * ways):
            whole = torch.cat([prompts.split(lengths, 2)[sequence // ways], tokens[:, :, sequence]], dim=2)
            expected = attend(layer, whole, [whole.size(2)], window)[-steps:]
            torch.testing.assert_close(torch.stack(found)[:, sequence], expected)
