"""People upload a run's folder as the model, so it must give nothing else away."""

import hashlib
import json
import stat
import subprocess

import pytest

from tests.cases import CASES
from tests.launcher import ROOT, launch

SECRET = "KEY = 'not-for-the-hub'\n"


def uploaded(run):
    """The hub's client lists every file, and the hub leaves out those that the root's .gitignore names."""
    git = ["git", "--git-dir", run.parent / "git", "--work-tree", run]
    subprocess.run([*git, "init", "--quiet"], check=True)
    listing = [*git, "ls-files", "--others", f"--exclude-from={run}/.gitignore"]
    return set(subprocess.run(listing, cwd=run, check=True, capture_output=True, text=True).stdout.split())


@pytest.mark.parametrize("recipe", ["grpo", pytest.param("dpo", marks=pytest.mark.ci)])
def test_only_named_code_is_copied_and_only_the_model_is_uploaded(recipe, tmp_path):
    job, run, script = CASES[recipe](tmp_path), tmp_path / "run", tmp_path / "mine.py"
    (tmp_path / "my_keys.py").write_text(SECRET)
    finding = f"import sys\nsys.path.append({str(tmp_path)!r})\nimport my_keys\n"
    script.write_text(finding * (recipe == "dpo") + (ROOT / job.script).read_text())
    named = {script: 0o750}
    if recipe == "grpo":
        (reward := tmp_path / "reward.py").write_text("import my_keys\n" + reward.read_text())
        named[reward] = 0o600
    for path, mode in named.items():
        path.chmod(mode)
    launch(script, *job.flags(run, "--train-iters", 1))

    copies = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (run / "source").rglob("*")}
    assert copies == {path.name: mode for path, mode in named.items()}
    hashes = json.loads((run / "run.json").read_text())["source_sha256"]
    assert hashes["my_keys.py"] == hashlib.sha256(SECRET.encode()).hexdigest()
    shared, models = uploaded(run), {path.name for path in job.model.iterdir()}
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= shared
    assert {name.partition("/")[0] for name in shared} <= {*models, ".gitignore", "README.md", "generation_config.json"}
    assert not [name for name in shared if str(tmp_path).encode() in (run / name).read_bytes()]

    (tmp_path / "my_keys.py").write_text(SECRET + "# edited\n")
    assert "my_keys.py changed after step 1" in launch(script, *job.flags(run, "--train-iters", 2)).output
    assert not list(run.rglob("my_keys.py"))
