import pytest

from tests.cases import CASES, recipes
from tests.cluster.mixed_soak import mixed_soak
from tests.cluster.soak import soak


@pytest.mark.ci
def test_a_few_random_kills():
    result = soak("anole", kills=3)
    assert sum(result["kills"].values()) == 3 and result["weight difference"] < 1e-3


@pytest.mark.ci
def test_one_trial_of_mixed_disturbances_for_each_recipe():
    result = mixed_soak(trials=len(CASES))  # each trial asserts how it ends
    assert result["endings"]["the weights of an undisturbed run"] >= 3 and result["disturbances"]["damaged file"]


@pytest.mark.long
@pytest.mark.parametrize("recipe", recipes())
def test_a_run_killed_at_random_moments_ends_as_if_left_alone(recipe):
    result = soak(recipe, kills=8)
    assert sum(result["kills"].values()) == 8 and result["checkpoints resumed from"] >= 3
    assert result["kills"].get("in the export")
    assert result["weight difference"] < 1e-3
