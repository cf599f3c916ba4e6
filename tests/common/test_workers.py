"""Loader workers outlive a signal to the whole job, but never their own rank."""

import subprocess
import sys

from tests.launcher import ROOT

LEAVES_A_LOADER_OPEN = """
import multiprocessing, subprocess
from common.data.workers import in_workers
squares = in_workers(lambda n: n * n, range(100), 1)
print(next(squares))
(worker,) = multiprocessing.active_children()
subprocess.run(["sh", "-c", f"kill -TERM {worker.pid}"], check=True)
print([next(squares) for _ in range(9)][-1])
"""


def test_a_job_that_stops_early_exits():
    """A reference cycle can keep a loop's loader open until the interpreter exits, and waits for the workers."""
    done = subprocess.run([sys.executable, "-c", LEAVES_A_LOADER_OPEN], cwd=ROOT, capture_output=True, timeout=120)
    assert (done.returncode, done.stdout.split(), done.stderr) == (0, [b"0", b"81"], b"")
