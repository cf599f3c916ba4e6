"""A tracker can never end a run, and sees each step once."""

import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest

from tests.cases import with_ming_only
from tests.cluster.helpers import after_step, checkpoint_steps, in_turn, signal_self
from tests.launcher import metrics, wait_until

pytestmark = with_ming_only


def _wandb(file, broken=None, hangs=False):
    """It appends each row's step to `file`. The call named `broken` fails."""
    from common.reporting import trackers

    def call(name, result=None):
        def run(*arguments, **options):
            if name == broken:
                time.sleep(3600 * hangs)
                raise ConnectionResetError("the service has gone")
            if name == "log":
                with file.open("a") as log:
                    print(arguments[0]["step"], file=log)
            return result

        return run

    trackers.SECONDS_TO_WAIT = 0.2 if hangs else 60
    tracker = SimpleNamespace(**{name: call(name) for name in ("log", "define_metric", "finish")})
    sys.modules["wandb"] = SimpleNamespace(init=call("init", tracker), __spec__=sys.__spec__)


@pytest.mark.parametrize(
    ("broken", "hangs"),
    [("log", False), *(pytest.param(*one, marks=pytest.mark.ci) for one in [("init", False), ("finish", True)])],
)
def test_a_job_saves_and_is_requeued_whatever_its_tracker_does(job, tmp_path, broken, hangs):
    term = partial(after_step, partial(signal_self, signal.SIGTERM), [2])
    probe = partial(in_turn, partial(_wandb, tmp_path / "sent", broken, hangs), term)
    output = job.run(tmp_path / "run", "--report-to", "wandb", probe=probe).output
    assert output.count("goes on without wandb") == 1 and "Stopped after step 2 on SIGTERM" in output
    assert checkpoint_steps(tmp_path / "run") == [2]


def _break_tensorboard():
    from torch.utils.tensorboard import SummaryWriter

    SummaryWriter.add_scalar = lambda *arguments: 1 / 0


@pytest.mark.ci
def test_one_trackers_failure_leaves_the_other(job, tmp_path):
    probe = partial(in_turn, partial(_wandb, tmp_path / "sent"), _break_tensorboard)
    output = job.run(tmp_path / "run", "--train-iters", 2, "--report-to", "wandb", "tensorboard", probe=probe).output
    assert "goes on without tensorboard" in output and (tmp_path / "sent").read_text().split() == ["1", "2"]


def _die_once_sent(run):
    wait_until(lambda: [mark.read_text() for mark in run.glob("wandb/last-sent-*")] == ["5"] and checkpoint_steps(run))
    signal_self(signal.SIGKILL)


def test_wandb_gets_each_step_once_over_a_failure_a_kill_and_a_resume(job, tmp_path):
    run, sent, flags = tmp_path / "run", tmp_path / "sent", ("--report-to", "wandb")
    job.run(run, *flags, "--stop-after", 2, probe=partial(_wandb, sent, "log"))
    die = partial(after_step, partial(_die_once_sent, run), [5])
    job.run(run, *flags, probe=partial(in_turn, partial(_wandb, sent), die), check=False)
    assert "Resuming after step 2" in job.run(run, *flags, probe=partial(_wandb, sent)).output
    assert sent.read_text().split() == [str(row["step"]) for row in metrics(run)] == list("12345678")
