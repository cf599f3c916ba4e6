"""Groups of completions: their file in the run folder, their statistics, and replaying such a file."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from common.data.records import read_records
from common.distributed.world import World
from common.errors import UserError
from common.files import append_json_lines, flush_to_disk
from recipes.grpo_audio.data import AudioData
from recipes.grpo_audio.prompts import Prompt
from recipes.grpo_audio.rewards import Rewards

FILE = "completions.jsonl"
FLAT_GROUPS_TO_WARN = 10  # in a row, each with equal rewards


@dataclass
class Group:
    prompt: Prompt
    completions: list[list[int]]  # each through its first end token
    texts: list[str]
    rewards: list[dict[str, float]]  # unweighted, by name
    totals: list[float]

    @property
    def tokens(self) -> int:
        """The prompt counts once."""
        return len(self.prompt.ids) + sum(len(ids) for ids in self.completions)


class CompletionLog:
    """Rank 0 writes. Lines of the steps still to do, left by a job that was killed, are dropped."""

    def __init__(self, folder: Path, first_step: int, stop_ids: set[int], rewards: Rewards, world: World) -> None:
        self.path, self.stop_ids, self.rewards, self.world = folder / FILE, stop_ids, rewards, world
        self.flat_groups, self.has_warned = 0, False
        if world.is_main and self.path.exists():
            with self.path.open("r+b") as file:
                file.truncate(sum(map(len, takewhile(lambda line: _step_of(line) < first_step, file))))

    def add(self, step: int, groups: list[Group]) -> dict[str, float]:
        """Returns the step's statistics, over all ranks. A collective."""
        mine = [
            {
                "step": step,
                "source": group.prompt.source,
                "row": group.prompt.row,
                "completions": [
                    {"ids": ids, "text": text, "rewards": rewards, "reward": total}
                    for ids, text, rewards, total in zip(
                        group.completions, group.texts, group.rewards, group.totals, strict=True
                    )
                ],
            }
            for group in groups
        ]
        lines: list[Any] = sorted(
            (line for share in self.world.gather(mine) for line in share),
            key=lambda line: (line["source"], line["row"]),
        )
        if self.world.is_main:
            append_json_lines(self.path, lines)
            flush_to_disk(self.path)  # a resumed run counts on these lines
        if not lines:
            return {}
        completions = [one for line in lines for one in line["completions"]]
        spreads = [stdev(one["reward"] for one in line["completions"]) for line in lines]
        self.flat_groups = 0 if any(spreads) else self.flat_groups + len(spreads)
        if self.flat_groups >= FLAT_GROUPS_TO_WARN and not self.has_warned:
            self.has_warned = True
            self.world.print(
                f"warning: in each of the last {self.flat_groups} groups all completions had the same reward, which "
                f"teaches nothing. If that reward is low, read {self.path}, and check --reward-format."
            )
        return {
            "reward": fmean(one["reward"] for one in completions),
            **{
                f"reward/{name}": weight * fmean(one["rewards"][name] for one in completions)
                for name, (_, weight) in self.rewards.items()
            },
            "reward_std": fmean(spreads),
            "equal_groups": fmean(spread == 0 for spread in spreads),
            "completion_length": fmean(len(one["ids"]) for one in completions),
            "unfinished": fmean(one["ids"][-1] not in self.stop_ids for one in completions),
        }


def _step_of(line: bytes) -> float:
    with suppress(ValueError):
        return json.loads(line)["step"] if line.endswith(b"\n") else float("inf")
    return float("inf")


class Replay:
    """Groups from a file. Only `step`, `source`, `row` and each completion's `ids` are read."""

    def __init__(self, path: Path, data: AudioData) -> None:
        self.path, self.data = path, data
        self.samples: dict[int, list[int]] = {}  # by step
        self._groups: dict[tuple[int, str, int], list[list[int]]] = {}
        self._sample_of = {row: sample for sample, row in enumerate(data.rows)}
        read_records(path, self._add)

    def completions(self, step: int, prompts: list[Prompt]) -> list[list[list[int]]]:
        return [self._groups[step, prompt.source, prompt.row] for prompt in prompts]

    def steps_within(self, steps: range) -> range:
        """From the run's next step to the first that the file lacks."""
        if steps and steps.start not in self.samples:
            raise UserError(
                f"{self.path} has no group for step {steps.start}, the run's next. To replay a later step, "
                "give --resume-from with the checkpoint before it."
            )
        return steps[: sum(1 for _ in takewhile(self.samples.__contains__, steps))]

    def _add(self, line: Any) -> None:
        vocabulary, audio_id = self.data.maker.vocabulary, self.data.maker.audio_id
        try:
            step, source, row = int(line["step"]), str(line["source"]), int(line["row"])
            completions = [[int(id_) for id_ in one["ids"]] for one in line["completions"]]
        except (KeyError, TypeError, ValueError):
            raise UserError("it needs `step`, `source`, `row`, and `completions` that each have `ids`.") from None
        if (source, row) not in self._sample_of:
            raise UserError(f"{source} row {row} is not among this run's rows. See --dataset-num and --safety-mixture.")
        if (step, source, row) in self._groups:
            raise UserError("the step has a group for that row already.")
        if len(completions) < 2 or not all(completions):
            raise UserError("a group needs two completions or more, none of them empty.")
        if not all(0 <= id_ < vocabulary.size and id_ != audio_id for ids in completions for id_ in ids):
            raise UserError("an id is the audio placeholder's, or is not in the vocabulary.")
        ends = [next((n for n, id_ in enumerate(ids, 1) if id_ in vocabulary.stop_ids), None) for ids in completions]
        self._groups[step, source, row] = [ids[:end] for ids, end in zip(completions, ends, strict=True)]
        self.samples.setdefault(step, []).append(self._sample_of[source, row])
