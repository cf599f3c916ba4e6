import json

import pytest
from pytest import approx

from tests.launcher import launch, metrics, python
from tests.ming.helpers import SCRIPT

pytestmark = pytest.mark.slow


def test_the_demo_learns(tmp_path):
    launch(SCRIPT, "--demo", "--save", tmp_path, timeout=900)
    result = json.loads((tmp_path / "demo.json").read_text())
    assert result["metric"] == "exact_answers" and result["before"] <= 0.25 and result["after"] >= 0.9
    assert metrics(tmp_path, "val_loss")[-1]["val_loss"] < 0.1


def test_the_tiny_benchmark_times_three_programs_doing_the_same_work(tmp_path):
    python("-m", "benchmarks.run", "ming", "--size", "tiny", "--json", tmp_path / "results.json")
    results = json.loads((tmp_path / "results.json").read_text())
    for name in ("ours", "original", "stock"):
        assert all(results[name][key] > 0 for key in ("tokens_per_s", "mfu", "peak_gib"))
        assert results[name]["first_loss"] == approx(results["ours"]["first_loss"], rel=1e-5)
