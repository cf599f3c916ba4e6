"""Leaving the tuned path is said once and recorded; and --compile, which takes that path on any device."""

import json
import os
from functools import partial

import pytest
from pytest import approx

from tests.cases import CASES
from tests.cluster.helpers import rank
from tests.launcher import metrics
from tests.ming import helpers as ming
from tests.ming.test_tuned_path import _take_the_cuda_path


def recorded(run):
    return json.loads((run / "run.json").read_text())["fallbacks"]


def test_each_is_said_once_and_recorded(tmp_path):
    output = CASES["grpo_audio"](tmp_path).run(tmp_path / "run", "--train-iters", 2, processes=2).output
    assert output.count("note: attention takes one SDPA call") == output.count("note: decoding runs eagerly") == 1
    assert "Warning" not in output  # FSDP warns of a model that returns a view
    assert recorded(tmp_path / "run") == {
        "eager_decoding": "the device is cpu",
        "sdpa": "that kernel needs CUDA, and the device is cpu",
    }


def _loop_over_experts_on_rank_one():
    from recipes.shared.vlm import experts

    if rank() == 1:
        experts._grouped_linear = partial(experts._linear_by_expert, reason="rank 1 must")


def test_another_ranks_is_reported_and_outlasts_a_resume(tmp_path):
    job, run = CASES["ming"](tmp_path), tmp_path / "run"
    output = job.run(run, "--stop-after", 1, processes=2, probe=_loop_over_experts_on_rank_one).output
    assert output.count("note: the experts run in a loop") == 1 and "Warning" not in output
    assert "the experts run in a loop" not in job.run(run, "--stop-after", 2).output
    assert recorded(run)["looped_experts"] == "rank 1 must"


def test_the_tuned_path_reports_none(tmp_path):
    probe = partial(_take_the_cuda_path, tmp_path / "graphs")
    job = CASES["anole"](tmp_path)
    output = job.run(tmp_path / "tuned", "--stop-after", 1, "--precision", "bf16", probe=probe).output
    assert "note:" not in output and recorded(tmp_path / "tuned") == {}


def test_compile_and_no_compile_are_refused_together(tmp_path):
    assert "not both" in ming.train(tmp_path, "--compile", "--no-compile", check=False).error


@pytest.mark.ci
@pytest.mark.parametrize(
    ("recipe", "processes", "more"),
    [
        ("anole", 1, ("--micro-batch-size", 1)),
        pytest.param("ming", 2, ("--recompute",), marks=pytest.mark.long),
        pytest.param("onegen", 1, ("--lora-rank", 2), marks=pytest.mark.long),
        pytest.param("video_reward", 1, (), marks=pytest.mark.long),
        pytest.param("grpo_audio", 1, (), marks=pytest.mark.long),
        pytest.param("dpo", 1, (), marks=pytest.mark.long),
        pytest.param("grpo", 1, (), marks=pytest.mark.long),
    ],
)
def test_inductor_gives_the_eager_numbers(recipe, processes, more, tmp_path):
    job, flags = CASES[recipe](tmp_path), ("--stop-after", 3, *more)
    own_cache = partial(_cache_code_in, tmp_path / "code")
    job.run(tmp_path / "eager", *flags, processes=processes)
    job.run(tmp_path / "compiled", *flags, "--compile", processes=processes, probe=own_cache, timeout=1200)
    assert list((tmp_path / "code").rglob("*.so"))
    for compiled, eager in zip(metrics(tmp_path / "compiled"), metrics(tmp_path / "eager"), strict=True):
        assert compiled["loss"] == approx(eager["loss"], rel=1e-4, abs=1e-6)
        assert compiled["grad_norm"] == approx(eager["grad_norm"], rel=1e-3)


def _cache_code_in(folder):
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)
