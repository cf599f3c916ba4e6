import json

import pytest
from pytest import approx

from tests.cases import CASES
from tests.launcher import launch, python


def assert_three_programs_did_the_same_work(path):
    results = json.loads(path.read_text())
    for name in ("ours", "original", "stock"):
        assert all(results[name][key] > 0 for key in ("tokens_per_s", "mfu", "peak_gib"))
        assert results[name]["first_loss"] == approx(results["ours"]["first_loss"], rel=1e-5, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", CASES)
def test_the_baselines_do_the_same_work(recipe, tmp_path, monkeypatch):
    from benchmarks import run

    def forked(command, last_line):
        launch(*(part for part in command[1:] if part != "-m"))

    monkeypatch.setattr("benchmarks.harness._run_until", forked)
    monkeypatch.setattr(run, "pick_device", lambda: run.torch.device("cpu"))
    run.main(run.Config(recipe, "tiny", tmp_path / "results.json"))
    assert_three_programs_did_the_same_work(tmp_path / "results.json")


@pytest.mark.long
def test_the_benchmark_command(tmp_path):
    python("-m", "benchmarks.run", "ming", "--size", "tiny", "--json", tmp_path / "results.json")
    assert_three_programs_did_the_same_work(tmp_path / "results.json")
