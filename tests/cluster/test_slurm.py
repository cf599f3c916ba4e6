"""launch/slurm.sbatch under a real one-node Slurm, which the test starts on 127.0.0.1 and stops."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.cases import with_ming_only
from tests.cluster.helpers import assert_same_run, checkpoint_steps
from tests.cluster.test_launchers import ON_CPU, free_port
from tests.launcher import ROOT, metrics, wait_until

SEARCH_PATH = f"{os.environ['PATH']}:/usr/sbin"
MISSING = [name for name in ("slurmctld", "slurmd", "sbatch", "munged") if not shutil.which(name, path=SEARCH_PATH)]
pytestmark = [pytest.mark.ci, pytest.mark.skipif(MISSING, reason=f"not installed: {', '.join(MISSING)}")]

SETTINGS = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes={host} Default=YES State=UP
"""


class Slurm:
    def __init__(self, folder):
        own = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "SBATCH"))}
        self.environment = own | ON_CPU | {"SLURM_CONF": f"{folder}/slurm.conf", "PATH": SEARCH_PATH}
        self.environment |= {"HEAD": "127.0.0.1", "PORT": str(free_port())}

    def __call__(self, *command):
        options = {"env": self.environment, "cwd": ROOT, "capture_output": True, "text": True}
        return subprocess.run(list(map(str, command)), **options).stdout.strip()

    def submit(self, log, *arguments):
        return self("sbatch", "--parsable", "--output", log, "launch/slurm.sbatch", *arguments)

    def end_of(self, job_id):
        """Its last state, and how often it was requeued."""
        wait_until(lambda: not self("squeue", "--noheader", "--job", job_id), 300)
        about = dict(re.findall(r"(\w+)=(\S*)", self("scontrol", "show", "job", job_id)))
        return about["JobState"], int(about["Restarts"])


@pytest.fixture(scope="module")
def slurm():
    with tempfile.TemporaryDirectory() as name:  # a socket's path must be short
        folder, slurm = Path(name), Slurm(name)
        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (folder / "slurm.conf").write_text(SETTINGS.format(host=host, ports=ports, user=getpass.getuser(), folder=name))
        (folder / "munge.key").write_bytes(os.urandom(64))
        (folder / "munge.key").chmod(0o600)
        munge = [f"--{option}={name}/munge.{end}" for option, end in (("socket", "socket"), ("key-file", "key"))]
        munge += [f"--{kind}-file={name}/munge.{kind}" for kind in ("pid", "seed", "log")]
        daemons = []
        try:
            for command in (["munged", "--foreground", "--force", *munge], ["slurmctld", "-D"], ["slurmd", "-D"]):
                daemons.append(subprocess.Popen(command, env=slurm.environment, stdout=sys.stderr))
                wait_until((folder / "munge.socket").exists, 30)
            wait_until(lambda: slurm("sinfo", "--noheader", "--format", "%T") == "idle", 60)
            yield slurm
            slurm("scancel", "--partition", "all")
            wait_until(lambda: not slurm("squeue", "--noheader"), 60)
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def steps_done(run):
    return len(metrics(run)) if (run / "metrics.jsonl").exists() else 0


@with_ming_only
def test_a_job_requeues_until_it_finishes_but_never_after_a_failure_or_a_cancel(slurm, job, tmp_path):
    run, log, brake, length = tmp_path / "run", tmp_path / "log", tmp_path / "brake", ("--train-iters", 40)
    command = ["tests/cluster/paced.py", brake, job.script, *job.flags(run, *length, "--num-workers", 1)]
    brake.touch()

    def interrupt(job_id, *how):
        """Once the job has trained a new step, signal it, and wait for its checkpoint."""
        before, stops = steps_done(run), log.read_text().count("Stopped after") if log.exists() else 0
        wait_until(lambda: steps_done(run) > before)
        slurm("scancel", *how, job_id)
        wait_until(lambda: log.read_text().count("Stopped after") > stops)
        assert checkpoint_steps(run)[-1] == steps_done(run)

    job_id = slurm.submit(log, *command)
    interrupt(job_id)
    assert slurm.end_of(job_id) == ("CANCELLED", 0)

    job_id = slurm.submit(log, *command)
    interrupt(job_id, "--batch", "--signal", "USR1")  # the warning before the time limit
    interrupt(job_id, "--signal", "TERM")  # preemption with a grace time
    brake.unlink()
    assert slurm.end_of(job_id) == ("COMPLETED", 2), log.read_text()
    assert "the scheduler's warning" in log.read_text() and log.read_text().count("Resuming after") == 3
    job.run(tmp_path / "whole", *length, processes=2)
    assert_same_run(run, tmp_path / "whole")

    job_id = slurm.submit(log, *command, "--lr", 1)
    assert slurm.end_of(job_id) == ("FAILED", 0) and "holds another run" in log.read_text()
    assert not (ROOT / f".plainloop-job-{job_id}").exists()
