"""Every demo's first steps, at its default flags."""

import json
import math

import pytest

from tests.launcher import launch, metrics
from tests.users.test_manual import SCRIPTS

pytestmark = [pytest.mark.every_version, pytest.mark.ci]


@pytest.mark.parametrize("script", SCRIPTS)
def test_its_first_steps(script, tmp_path):
    output = launch(f"{script}.py", "--demo", "--save", tmp_path, "--train-iters", 3).output
    rows = metrics(tmp_path)
    assert len(rows) == 3 and all(math.isfinite(row["loss"]) and row["bad_samples"] == 0 for row in rows)
    assert 0 <= json.loads((tmp_path / "demo.json").read_text())["after"] <= 1
    assert "DeprecationWarning" not in output
