"""Kill a run at random moments, restart it on 1, 2 or 3 processes, and compare it with one left alone.

python -m tests.cluster.soak --recipe ming --kills 30 --seed 0
"""

import json
import random
import re
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import tyro

from tests.cases import CASES
from tests.cluster.helpers import assert_same_up_to_rounding, checkpoint_steps, rank
from tests.launcher import metrics, wait_until

KILLS_IN_THE_EXPORT = 0.2


def _slow_disk(run):
    """Saves and the export last long enough for a kill to land inside them, and the run cannot end by itself."""
    import sys

    import common.checkpointing.run

    def dawdle(event, arguments):
        if event in ("open", "os.rename") and str(arguments[0]).startswith((f"{run}/checkpoints/.", f"{run}/.export")):
            time.sleep(0.03 if "checkpoints" in str(arguments[0]) else 0.01)

    sys.addaudithook(dawdle)
    common.checkpointing.run.mark_finished = lambda folder: time.sleep(3600)
    run.with_name(f"started-{rank()}").touch()


def _kill(run, moment, generator, landed, ranks):
    started, done = time.time(), checkpoint_steps(run)[-1:]
    if moment in ("training", "saving") and generator.random() < 0.8:  # most jobs get somewhere first
        wait_until(lambda: checkpoint_steps(run)[-1:] > done or (run / ".export").exists())
    old_partials = set(run.glob("checkpoints/.step-*"))
    exported = run / ".export"
    triggers = {
        "start-up": run.with_name("started-0").exists,
        "training": lambda: _is_newer(run / "metrics.jsonl", started),
        "saving": lambda: set(run.glob("checkpoints/.step-*")) - old_partials,
        "export": lambda: _is_newer(exported, started),
    }
    wait_until(lambda: triggers[moment]() or triggers["export"]() or not all(one.is_alive() for one in ranks))
    assert all(one.is_alive() for one in ranks), "a restart failed by itself"
    time.sleep(generator.uniform(0, {"start-up": 0.5, "training": 1.0, "saving": 0.15, "export": 0.15}[moment]))
    for victim in ranks if generator.random() < 0.5 else [generator.choice(ranks)]:
        victim.kill()
    is_saving = set(run.glob("checkpoints/.step-*")) - old_partials
    landed["in a save" if is_saving else "in the export" if (run / ".export").exists() else "elsewhere"] += 1
    time.sleep(generator.uniform(0, 0.3))  # as a launcher would, after a while
    for one in ranks:
        one.kill()


def _is_newer(path, moment):
    try:
        return path.stat().st_mtime > moment
    except FileNotFoundError:
        return False


def soak(recipe: str = "ming", kills: int = 30, seed: int = 0) -> dict:
    """The seed fixes the layouts, phases and delays; the exact instruction hit is the scheduler's choice."""
    generator, landed, resumed_from = random.Random(seed), Counter(), set()
    with tempfile.TemporaryDirectory() as name:
        job, run, steps = CASES[recipe](Path(name)), Path(name, "run"), 4 * kills
        flags = ("--train-iters", steps, "--save-every", 2, "--lr", 2e-5, "--cache-dir", name)
        for number in range(kills):
            is_late = number >= kills * (1 - KILLS_IN_THE_EXPORT)
            moment = "export" if is_late else generator.choices(["start-up", "training", "saving"], [1, 3, 4])[0]
            layout = ("--micro-batch-size", generator.randint(1, 4), "--num-workers", generator.randint(0, 1))
            processes = generator.randint(1, 3)
            run.with_name("started-0").unlink(missing_ok=True)
            killer = partial(_kill, run, moment, generator, landed)
            output = job.run(
                run, *flags, *layout, processes=processes, probe=partial(_slow_disk, run), meanwhile=killer, check=False
            ).output
            resumed_from.update(re.findall(r"Resuming after step (\d+)", output))
            assert "damaged" not in output, output
            print(f"kill {number + 1}: {processes} processes, aimed at {moment}; checkpoints {checkpoint_steps(run)}")
        job.run(run, *flags, processes=generator.randint(1, 3))
        job.run(Path(name, "whole"), *flags)
        assert [row["step"] for row in metrics(run)] == list(range(1, steps + 1))
        assert json.loads((run / "run.json").read_text())["finished"]
        difference = assert_same_up_to_rounding(run, Path(name, "whole"), job.model)
        return {"kills": dict(landed), "checkpoints resumed from": len(resumed_from), "weight difference": difference}


if __name__ == "__main__":
    from tests.cluster import soak as by_name  # so that the ranks can import the probe

    print(tyro.cli(by_name.soak, description=__doc__))
