"""Disturb runs of every recipe in seeded ways, and see that none ends in other weights.

python -m tests.cluster.mixed_soak --trials 100 --seed 0

A trial is one to three jobs that are killed, stopped or cannot write, each on 1 to 3 processes, with a file
often damaged after each. A last job is left alone. It must end in the weights of an undisturbed run, or in one
error that names a damaged file.
"""

import os
import random
import resource
import signal
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import tyro

from tests.cases import CASES
from tests.cluster.helpers import after_step, assert_same_weights_up_to_rounding, rank, signal_self

FLAGS = ("--save-every", 2)


def _die_at_a_write(run, count, only_rank):
    """Just before this rank's nth write or rename in the run folder, leaving out the copies in source/."""
    writes = []

    def watch(event, arguments):
        is_write = event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        path = str(arguments[0]) if is_write else ""
        if rank() == only_rank and path.startswith(str(run)) and not path.startswith(f"{run}/source"):
            writes.append(path)
            if len(writes) == count:
                signal_self(signal.SIGKILL)

    sys.addaudithook(watch)


def _limit_file_size(size):
    """With a signal, or the job would wait for room."""
    signal_self(signal.SIGTERM)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def draw_disturbance(generator, run, processes):
    """Its name, its flags and its probe."""
    kind = generator.choice(["kill at a write", "kill after a step", "failed write", "stop", "none"])
    step, victim = generator.randint(1, 8), generator.randrange(processes)
    if kind == "kill at a write":
        count = generator.randint(1, 60 if victim == 0 else 4)
        return kind, (), partial(_die_at_a_write, run, count, victim)
    if kind == "kill after a step":
        return kind, (), partial(after_step, partial(signal_self, signal.SIGKILL), [step], victim)
    if kind == "failed write":
        return kind, (), partial(after_step, partial(_limit_file_size, 20_000), [step], victim)
    return kind, ("--stop-after", step) if kind == "stop" else (), None


def damage_a_file(generator, run):
    """Returns the file, if the run has any yet."""
    groups = [
        sorted(run.glob("checkpoints/step-*/*.distcp")),
        sorted(path for path in run.glob("checkpoints/step-*/*") if path.suffix != ".distcp"),
        sorted([*run.glob("run.json"), *run.glob("*.jsonl")]),
        sorted(run.glob("*.safetensors")),
    ]
    groups = [[path for path in group if path.stat().st_size] for group in groups]
    if not any(groups):
        return None
    path = generator.choice(generator.choice([group for group in groups if group]))
    content, how = bytearray(path.read_bytes()), generator.choice(["flip", "zero", "cut", "delete"])
    start = generator.randrange(len(content))
    if how == "flip":
        content[start] ^= 1 << generator.randrange(8)
    elif how == "zero":
        content[start : start + 4096] = bytes(len(content[start : start + 4096]))
    else:
        del content[start:]
    path.write_bytes(content)
    if how == "delete":
        path.unlink()
    return path


def run_trial(job, undisturbed, run, generator, seen):
    damaged = []
    for _ in range(generator.randint(1, 3)):
        processes = generator.randint(1, 3)
        kind, flags, probe = draw_disturbance(generator, run, processes)
        result = job.run(run, *FLAGS, *flags, processes=processes, probe=probe, check=False)
        if any(result.codes) and not kind.startswith("kill"):  # a killed rank's peers show why they lost it
            assert result.error
        seen[kind] += 1
        if generator.random() < 0.6 and (path := damage_a_file(generator, run)):
            damaged.append(path)
            seen["damaged file"] += 1

    last = job.run(run, *FLAGS, processes=generator.randint(1, 3), check=False)
    if any(last.codes):
        assert any(path.name in last.error for path in damaged), (damaged, last.output)
        return "an error that names the damaged file"
    assert_same_weights_up_to_rounding(run, undisturbed, job.model)
    return "the weights of an undisturbed run"


def mixed_soak(trials: int = 100, seed: int = 0, first_trial: int = 0) -> dict:
    """Trial n has the same draws whichever trial comes first, so that a failure can be run alone."""
    endings, seen, jobs = Counter(), Counter(), {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("XDG_CACHE_HOME", scratch)
        for trial in range(first_trial, first_trial + trials):
            recipe = list(CASES)[trial % len(CASES)]
            folder = Path(scratch, recipe)
            if recipe not in jobs:
                folder.mkdir()
                jobs[recipe] = CASES[recipe](folder)
                jobs[recipe].run(folder / "undisturbed", *FLAGS)
            generator = random.Random(f"{seed} {trial}")
            ending = run_trial(jobs[recipe], folder / "undisturbed", folder / f"trial-{trial}", generator, seen)
            endings[ending] += 1
            print(f"trial {trial}, {recipe}: {ending}", flush=True)
    return {"endings": dict(endings), "disturbances": dict(seen)}


if __name__ == "__main__":
    from tests.cluster import mixed_soak as by_name  # so that the ranks can import the probes

    print(tyro.cli(by_name.mixed_soak, description=__doc__))
