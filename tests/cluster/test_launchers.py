"""The real torchrun and the scripts in launch/."""

import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from tests.cases import with_ming_only
from tests.cluster.helpers import assert_same_run, assert_same_up_to_rounding, checkpoint_steps
from tests.launcher import ROOT, metrics, wait_until

pytestmark = pytest.mark.ci

ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "PYTHON": sys.executable, "PROCESSES": "2"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def start():
    started = []

    def start_one(command, **environment):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
        started.append(subprocess.Popen(list(map(str, command)), env=os.environ | ON_CPU | environment, **options))
        return started[-1]

    yield start_one
    for process in started:
        process.terminate()


@pytest.mark.parametrize(
    ("launcher", "number", "reason"),
    [
        pytest.param(TORCHRUN, signal.SIGTERM, "SIGTERM", marks=pytest.mark.long),
        pytest.param(TORCHRUN, signal.SIGINT, "SIGINT", marks=pytest.mark.long),
        (["launch/node.sh"], signal.SIGUSR1, "SIGUSR1"),
        pytest.param(TORCHRUN, signal.SIGUSR1, "the launcher's exit", marks=pytest.mark.long),
    ],
    ids=["TERM", "INT", "USR1-forwarded", "USR1-not-forwarded"],
)
@with_ming_only
def test_a_signal_to_torchrun_with_workers_running(job, uninterrupted, tmp_path, start, launcher, number, reason):
    run, brake = tmp_path / "run", tmp_path / "brake"
    brake.touch()
    torchrun = start([*launcher, "tests/cluster/paced.py", brake, job.script, *job.flags(run, "--num-workers", 2)])
    wait_until(lambda: (run / "metrics.jsonl").exists() and metrics(run))
    torchrun.send_signal(number)
    output = torchrun.communicate(timeout=120)[0]  # returns once every rank and worker has closed the pipe

    last = metrics(run)[-1]["step"]
    assert f"Stopped after step {last} on {reason}" in output, output
    assert last < 8 and checkpoint_steps(run) == [last]
    job.run(run, processes=2)
    assert_same_run(run, uninterrupted)


@with_ming_only
def test_two_agents_sharded_within_and_replicated_across_match_one_process(job, tmp_path, start):
    command = ["launch/node.sh", job.script, *job.flags(tmp_path / "nodes", "--shard-within-node")]
    meeting = {"NODES": "2", "HEAD": "127.0.0.1", "PORT": str(free_port())}
    agents = [start(command, IS_HEAD=is_head, **meeting) for is_head in "10"]
    outputs = [agent.communicate(timeout=300)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], outputs
    assert len(list(tmp_path.glob("nodes/checkpoints/step-8/*.distcp"))) >= 2
    job.run(tmp_path / "one")
    assert_same_up_to_rounding(tmp_path / "nodes", tmp_path / "one", job.model)


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="shellcheck is not installed")
def test_shellcheck_is_clean():
    scripts = [ROOT / ".ci/run", *(path for path in (ROOT / "launch").rglob("*") if path.is_file())]
    checked = subprocess.run(["shellcheck", *scripts], capture_output=True, text=True)
    assert (checked.returncode, checked.stdout) == (0, "")


@pytest.mark.parametrize("devices", ["1", "8", "16", "64"])
@pytest.mark.parametrize("settings", sorted((ROOT / "launch/settings").iterdir()), ids=lambda path: path.stem)
def test_the_full_size_settings_are_valid_flags(tmp_path, settings, devices):
    from common.command_line import parse_flags

    (tmp_path / "sbatch").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "sbatch").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    needed = {"onegen": ["--workflow", ROOT / "tests/reference/onegen/workflow.json"], "grpo": ["--reward", "exact"]}
    command = [settings, devices, "--data-path", "d", "--save", "s", *needed.get(settings.stem, [])]
    words = subprocess.check_output(command, env=environment, text=True)
    sbatch, (script, *flags) = (part.split() for part in words.split("launch/slurm.sbatch"))
    assert int(sbatch[sbatch.index("--nodes") + 1]) * int(sbatch[sbatch.index("--gpus-per-node") + 1]) == int(devices)
    cfg = parse_flags(__import__(script.removesuffix(".py")).Config, args=flags)
    assert cfg.global_batch_size >= int(devices)


def test_the_ascend_launcher_says_what_is_missing(start):
    launcher = start(["launch/ascend.sh", "train.py"], PYTHON="false")
    assert "no NPU is usable" in launcher.communicate()[0] and launcher.returncode == 1


@pytest.mark.parametrize(
    ("job_state", "left_by_the_job", "is_requeued"),
    [
        ("JobState=COMPLETING Reason=TimeLimit", "progress", True),
        ("JobState=COMPLETING Reason=TimeLimit", "nothing", False),
        ("JobState=RUNNING PreemptTime=2026-01-01T00:00:00", "nothing", True),
        ("JobState=RUNNING PreemptTime=None", "progress", False),  # a rank was killed, say for its memory
    ],
)
def test_requeueing_a_job_that_left_no_outcome(tmp_path, start, job_state, left_by_the_job, is_requeued):
    commands = {
        "srun": f'touch "$PLAINLOOP_JOB_FOLDER/{left_by_the_job}"; exit 1',
        "scontrol": f'if [ "$1" = requeue ]; then echo requeued; else echo {job_state}; fi',
    }
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_JOB_NUM_NODES": "1", "HEAD": "127.0.0.1"}
    script = start(["bash", "launch/slurm.sbatch", "train.py"], PATH=f"{tmp_path}:{os.environ['PATH']}", **slurm)
    assert ("requeued" in script.communicate()[0], script.returncode) == (is_requeued, int(not is_requeued))
