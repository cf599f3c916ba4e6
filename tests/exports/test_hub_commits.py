"""A run keeps the commit of each hub id that it began with."""

import json
import shutil

import pytest

from common.files import pop_checksum, write_json_with_checksum
from tests.cases import CASES
from tests.exports.mock_hub import COMMIT
from tests.launcher import launch
from tests.ming import helpers as ming
from tests.ming.test_adapters import edit_settings, write_peft_adapter
from tests.rewards.test_models import TEMPLATE, write_classifier

MODEL, OTHER = "some/model", "some/other"


def push_other_files(hub, folder):
    """Every model gets a new commit, with another processor and config."""
    newer = {name: shutil.copytree(model, folder / "pushed" / name) for name, model in hub.models.items()}
    for path in (model / name for model in newer.values() for name in ("config.json", "tokenizer_config.json")):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"revised": True}))
    hub.push(newer)


def test_a_resume_a_branch_and_an_export_use_the_runs_commits(hub, tmp_path):
    hub.models |= {MODEL: ming.MODEL, OTHER: ming.MODEL}
    run, flags = tmp_path / "run", ("--processor-path", OTHER, "--train-iters", 3)
    ming.train(run, *flags, "--stop-after", 1, load=MODEL, probe=hub.probe())
    assert json.loads((run / "run.json").read_text())["hub_commits"] == {MODEL: COMMIT, OTHER: COMMIT}
    push_other_files(hub, tmp_path)
    ming.train(tmp_path / "new", *flags, "--stop-after", 1, load=MODEL, probe=hub.probe())  # moves the cache's `main`
    assert json.loads((tmp_path / "new/run.json").read_text())["hub_commits"][MODEL] == hub.commit

    offline, checkpoint = hub.probe(HF_HUB_OFFLINE="1"), run / "checkpoints/step-1"
    assert "Resuming after step 1" in ming.train(run, *flags, "--stop-after", 2, load=MODEL, probe=offline).output
    ming.train(tmp_path / "branch", *flags, "--resume-from", checkpoint, load=MODEL, probe=hub.probe())
    shutil.rmtree(hub.home)
    launch("recipes.ming.export", checkpoint, "--save", tmp_path / "export", probe=hub.probe())
    assert "revised" not in (tmp_path / "export/config.json").read_text()


@pytest.mark.ci
@pytest.mark.parametrize("recipe", ["grpo_audio", "video_reward"])
def test_other_recipes_and_a_reference_model_do_so_on_two_processes(hub, tmp_path, recipe):
    job, run, flags = CASES[recipe](tmp_path), tmp_path / "run", ("--load", MODEL, "--train-iters", 2)
    hub.models[MODEL] = job.model
    if recipe == "grpo_audio":
        hub.models[OTHER], flags = job.own_flags[-1], (*flags, "--original-model-name-or-path", OTHER)
    job.run(run, *flags, "--stop-after", 1, probe=hub.probe())
    assert json.loads((run / "run.json").read_text())["hub_commits"] == dict.fromkeys(hub.models, COMMIT)
    push_other_files(hub, tmp_path)
    assert "Resuming after step 1" in job.run(run, *flags, processes=2, probe=hub.probe()).output
    assert not list(hub.home.rglob(hub.commit))


@pytest.mark.ci
def test_so_do_an_adapter_its_base_and_a_reward_model(hub, stock_model, tmp_path):
    write_peft_adapter(stock_model("smolvlm"), tmp_path / "adapter")
    edit_settings(tmp_path / "adapter", base_model_name_or_path=MODEL)
    judge = write_classifier(tmp_path / "judge", "llama", TEMPLATE, num_labels=1)
    hub.models |= {MODEL: stock_model("smolvlm"), "some/adapter": tmp_path / "adapter", OTHER: judge}
    data = ming.write_records(tmp_path / "data.jsonl", [{"prompt": "What?"}] * 2)
    flags = ("--load", "some/adapter", "--reward", OTHER, "--data-path", data, "--save", tmp_path / "run")
    flags += ("--train-iters", 2, "--num-generations", 2, "--max-completion-length", 2, "--num-workers", 0)
    launch("train_grpo.py", *flags, "--stop-after", 1, probe=hub.probe())
    hub.push({})
    assert "Resuming after step 1" in launch("train_grpo.py", *flags, probe=hub.probe()).output
    assert json.loads((tmp_path / "run/run.json").read_text())["hub_commits"] == dict.fromkeys(hub.models, COMMIT)
    assert not list(hub.home.rglob(hub.commit))


@pytest.mark.ci
def test_a_run_that_recorded_only_paths_resumes_and_a_lost_commit_is_named(hub, tmp_path):
    hub.models[MODEL], run = shutil.copytree(ming.MODEL, tmp_path / "model"), tmp_path / "run"
    (tmp_path / "model/notes.txt").write_text("Not needed.")
    ming.train(run, "--train-iters", 3, "--stop-after", 1, load=MODEL, probe=hub.probe())
    record = json.loads((run / "run.json").read_text())
    pop_checksum(record)
    del record["hub_commits"]
    write_json_with_checksum(run / "run.json", record)
    push_other_files(hub, tmp_path)
    hub.history.clear()
    (hub.snapshot(MODEL) / "notes.txt").unlink()
    ming.train(run, "--train-iters", 3, "--stop-after", 2, load=MODEL, probe=hub.probe())
    shutil.rmtree(hub.home)
    error = ming.train(run, "--train-iters", 3, load=MODEL, probe=hub.probe(), check=False).error
    assert f"has the revision {COMMIT}" in error
