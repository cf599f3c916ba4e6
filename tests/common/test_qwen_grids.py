import math

from hypothesis import assume, given, settings
from hypothesis import strategies as st

from recipes.shared.qwen_grids import Grid, resized_size, rotary_positions

SIDES = st.integers(1, 30) | st.integers(1, 3000)


@settings(max_examples=1000)
@given(SIDES, SIDES, st.sampled_from([(0, 4000), (2000, 4000), (3136, 802816), (100352, 200704)]))
def test_sizes_follow_the_originals_rule_even_for_a_thin_strip(height, width, bounds):
    assume(max(height, width) <= 200 * min(height, width))
    least, most = bounds
    expected = [max(28, 28 * round(side / 28)) for side in (height, width)]
    if math.prod(expected) > most:
        expected = [max(28, 28 * math.floor(side / math.sqrt(height * width / most) / 28)) for side in (height, width)]
    elif math.prod(expected) < least:
        expected = [28 * math.ceil(side * math.sqrt(least / (height * width)) / 28) for side in (height, width)]
    assert list(resized_size(height, width, 28, least, most)) == expected


def test_positions_of_a_picture_right_before_a_clip():
    grids = iter([Grid(1, 2, 1), Grid(2, 1, 2, frame_interval=3.5)])
    time, height, width = rotary_positions([False, *[True] * 6, False], grids).tolist()
    assert time == [0, 1, 1, 3, 3, 6, 6, 7]
    assert height == [0, 1, 2, 3, 3, 3, 3, 7]
    assert width == [0, 1, 1, 3, 4, 3, 4, 7]
