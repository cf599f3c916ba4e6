from hypothesis import given
from hypothesis import strategies as st

from common.data.packing import plan_passes

LENGTHS = st.lists(st.integers(1, 300), min_size=1, max_size=60)


@given(LENGTHS, st.integers(1, 9), st.integers(1, 600), st.none() | st.integers(1, 8))
def test_every_sample_is_placed_once_within_the_caps(lengths, ranks, max_tokens, max_samples):
    plan = plan_passes(lengths, ranks, max_tokens, max_samples)
    assert sorted(sample for shares in plan for share in shares for sample in share) == list(range(len(lengths)))
    for shares in plan:
        assert len(shares) == ranks and any(shares)
        for share in shares:
            assert len(share) <= (max_samples or len(lengths))
            assert len(share) <= 1 or sum(lengths[sample] for sample in share) <= max_tokens


@given(LENGTHS, st.integers(1, 9))
def test_ranks_differ_by_at_most_one_sample(lengths, ranks):
    (shares,) = plan_passes(lengths, ranks, sum(lengths), None)
    loads = [sum(lengths[sample] for sample in share) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)


def test_like_sizes_share_a_pass():
    assert plan_passes([10, 100, 11, 99], 2, 1000, 1) == [[[1], [3]], [[2], [0]]]
