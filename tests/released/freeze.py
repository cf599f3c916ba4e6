"""Record what a release stores, so that tests can hold every later one to it. Run it once, when the commit is released.

    python -m tests.released.freeze COMMIT

It writes tests/released/COMMIT/ with that commit's own code. Each job gets an archive with its records, a run stopped
after step 3, and the losses that the whole run had. exports.json describes the release's export of each stopped run.
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from tests.cases import CASES
from tests.grpo_audio.stock_models import write_model
from tests.launcher import ROOT, metrics

HERE = Path(__file__).parent
STOPPED_AFTER = 3
EXPORT_FLAGS = (f"run/checkpoints/step-{STOPPED_AFTER}", "--save", "exported")
LORA = ("--lora-rank", 2)  # it keeps a checkpoint small, and is a format of its own to hold on to
MORE_FLAGS = {"ming": LORA, "anole": LORA, "video_reward_lora": LORA}


def omni_job(folder):
    """Qwen2.5-Omni's parameters have other names in this recipe than in its files."""
    job = CASES["grpo_audio"](folder)
    shutil.rmtree(job.model)
    job.model.mkdir()
    write_model("qwen2_5_omni", job.model)
    return replace(job, own_flags=job.own_flags[:-2])  # without the reference model, which is a Qwen2-Audio


JOBS = CASES | {"video_reward_lora": CASES["video_reward"], "grpo_audio_omni": omni_job}


def prepare(name, folder):
    """The test job in `folder`, where every path that a run stores is relative."""
    job = JOBS[name](folder)
    (folder / "reference").symlink_to(ROOT / "tests/reference")
    return job


def unpack(archive, folder):
    job = prepare(archive.name.removesuffix(".tar.xz"), folder)
    with tarfile.open(archive) as stored:
        stored.extractall(folder, filter="data")
    return job, json.loads((folder / "expected.json").read_text())


def weighted_sums(export):
    """A number for each tensor that changes if any of its values does. Unlike a hash, it allows for rounding."""
    sums = {}
    for file in sorted(export.rglob("*.safetensors")):
        for name, tensor in load_file(file).items():
            factors = np.random.RandomState(0).standard_normal(tensor.numel())
            sums[name] = float(tensor.double().flatten().numpy() @ factors) / tensor.numel() ** 0.5
    return sums


def run_python(release, folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(release), "XDG_CACHE_HOME": str(release / "cache")}
    subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, env=environment, check=True)


def record_job(name, release, folder):
    """Returns the names of what is to be stored."""

    def run(*arguments):
        run_python(release, folder, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2, *arguments)

    job = prepare(name, folder)
    flags = [str(flag) for flag in job.flags("run", *MORE_FLAGS.get(name, []))]
    flags = [flag.removeprefix(f"{folder}/").removeprefix(f"{ROOT}/tests/") for flag in flags]
    shutil.copy(release / job.script, folder)
    run(job.script, *flags, "--stop-after", STOPPED_AFTER)
    run(job.script, *flags, "--save", "finished")
    steps = [{key: row[key] for key in ("step", "loss", "grad_norm")} for row in metrics(folder / "finished")]
    (folder / "expected.json").write_text(json.dumps({"flags": flags, "steps": steps}, indent=1))

    # The base model is left out, since `prepare` makes it again.
    stored = ["run", "expected.json", *(path.name for path in folder.glob("*.jsonl"))]
    stored += [name for name in ("media", "other.mp4", "reward.py") if (folder / name).exists()]
    if name == "onegen":
        run("-m", "recipes.onegen.index", "--load", "finished", "--db-path", "db.jsonl", "--output", "db.index")
        shutil.rmtree(folder / "finished/checkpoints")
        stored += ["finished", "db.index"]
    return stored


def write_archives(release, target, scratch):
    target.mkdir()
    for name in JOBS:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        stored = record_job(name, release, folder)
        with tarfile.open(target / f"{name}.tar.xz", "w:xz") as archive:
            for path in stored:
                archive.add(folder / path, path)


def main(commit, scratch):
    release, target = scratch / "release", HERE / commit
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=ROOT))) as tree:
        tree.extractall(release, filter="data")
    if not target.exists():  # archives are never written again
        write_archives(release, target, scratch)
    exports = {}
    for archive in sorted(target.glob("*.tar.xz")):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        job, _ = unpack(archive, folder)
        run_python(release, folder, "-m", job.export_tool, *EXPORT_FLAGS)
        exports[archive.name] = weighted_sums(folder / "exported")
    (target / "exports.json").write_text(json.dumps(exports) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
