import json

import pytest

from tests.launcher import launch, metrics
from tests.ming.helpers import SCRIPT


@pytest.mark.long
def test_the_demo_learns(tmp_path):
    launch(SCRIPT, "--demo", "--save", tmp_path, timeout=900)
    result = json.loads((tmp_path / "demo.json").read_text())
    assert result["metric"] == "exact_answers" and result["before"] <= 0.25 and result["after"] >= 0.9
    assert metrics(tmp_path, "val_loss")[-1]["val_loss"] < 0.1


@pytest.mark.long
def test_a_short_demo_learns_the_form_of_the_answers(tmp_path):
    launch(SCRIPT, "--demo", "--save", tmp_path, "--train-iters", 40)
    assert metrics(tmp_path, "val_loss")[-1]["val_loss"] < metrics(tmp_path)[0]["loss"] / 3
    assert json.loads((tmp_path / "demo.json").read_text())["before"] <= 0.25
