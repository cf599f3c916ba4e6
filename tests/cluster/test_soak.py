import pytest

from tests.cases import CASES
from tests.cluster.soak import soak


@pytest.mark.slow
@pytest.mark.parametrize("recipe", CASES)
def test_a_run_killed_at_random_moments_ends_as_if_left_alone(recipe):
    landed = soak(recipe, kills=8)
    assert landed.pop("weight difference") < 1e-3 and sum(landed.values()) == 8
