"""The package as pip installs it, used from outside the checkout. Its libraries are this environment's."""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.launcher import ROOT, metrics
from tests.users.test_manual import SCRIPTS, TOOLS

pytestmark = pytest.mark.ci


def run(folder, *command):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(folder, requirement):
    """Returns the new environment's interpreter."""
    venv.create(folder / "env")
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "env"}))
    (packages / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    python = folder / "env/bin/python"
    run(folder, python, "-m", "pip", "install", "--no-index", "--no-build-isolation", requirement)
    return python


def copy_of_the_checkout(folder):
    """A build in the checkout itself would leave files there, and pack stale ones."""
    names = run(ROOT, "git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    for name in (name for name in names if (ROOT / name).is_file() and not name.startswith("tests/reference")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes((ROOT / name).read_bytes())
    return folder


@pytest.fixture(scope="module")
def from_a_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    source = copy_of_the_checkout(folder / "source")
    run(folder, sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation", source)
    return install(folder, *folder.glob("plainloop-*.whl"))


def assert_has_every_tool(python, folder):
    code = f"import importlib\nfor name in {SCRIPTS + TOOLS}: print(importlib.import_module(name).__file__)"
    files = run(folder, python, "-c", code).splitlines()
    assert len(files) == len(SCRIPTS + TOOLS) and all(Path(file).is_relative_to(python.parent.parent) for file in files)


def test_the_wheel_has_every_tool(from_a_wheel, tmp_path):
    assert_has_every_tool(from_a_wheel, tmp_path)


@pytest.mark.parametrize(
    "script", [one if one == "train_onegen" else pytest.param(one, marks=pytest.mark.long) for one in SCRIPTS]
)
def test_a_demo_runs_from_the_wheel(from_a_wheel, tmp_path, script):
    torchrun = (from_a_wheel, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    output = run(tmp_path, *torchrun, "-m", script, "--demo", "--save", "my run", "--train-iters", 2)
    assert len(metrics(tmp_path / "my run")) == 2 and (tmp_path / f"my run/source/{script}.py").exists()
    suggested = next(line for line in output.splitlines() if line.startswith("python -m recipes."))
    run(tmp_path, "bash", "-c", f"{from_a_wheel.parent}/{suggested}")


@pytest.mark.long
def test_from_a_git_url(tmp_path):
    source = copy_of_the_checkout(tmp_path / "source")
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.invalid commit -m all"):
        run(source, "git", *command.split())
    assert_has_every_tool(install(tmp_path, f"git+file://{source}"), tmp_path)
