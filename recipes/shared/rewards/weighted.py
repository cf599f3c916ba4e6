"""A run's rewards with their weights."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from common.distributed.world import World
from common.errors import UserError
from recipes.shared.messages import Message
from recipes.shared.rewards.built_in import COMPARING_WITH_THE_SOLUTION, tagged_format
from recipes.shared.rewards.calling import Call, call_reward, weighted_total
from recipes.shared.rewards.entries import split_weight, users_reward
from recipes.shared.rewards.judges import ModelOutput, RewardModels
from recipes.shared.rewards.watchdog import watching_rewards

CHOICES = "exact, number, choice, format, iou, file.py:function, module:function, or a reward model's folder or hub id"


class Attempt(NamedTuple):
    """One completion, with all that a reward may want to know about it."""

    text: str  # decoded without the chat template's own tokens, and not stripped
    row: dict[str, Any]  # the record's keys, and `solution`: None, a text, a number or a list
    place: str  # the record's file and line
    number: int  # of the completion in its group, from 0
    messages: list[Message]  # the prompt


class Rewards:
    """Every rank must make it, and should before the weights are loaded, so that a mistake shows at once.

    `opens_thinking` says that the chat template's generation prompt ends with <think>.
    """

    def __init__(self, entries: Sequence[str], world: World, opens_thinking: bool = False) -> None:
        if not entries:
            raise UserError(f"give at least one --reward: {CHOICES}.")
        self.world = world
        self.weights: dict[str, float] = {}  # by name
        self._functions: dict[str, Callable[..., Any]] = {}
        self._models = RewardModels(world)
        self._built_in: dict[str, Callable[..., Any]] = dict(COMPARING_WITH_THE_SOLUTION)
        self._built_in["format"] = partial(tagged_format, opens_thinking=opens_thinking)
        for entry in entries:
            source, weight = split_weight(entry)
            name, function = self._find(source)
            if name in self.weights:
                raise UserError(f"--reward {entry}: there is a reward named {name} already. Drop or rename one.")
            self.weights[name], self._functions[name] = weight, function
        comparing = COMPARING_WITH_THE_SOLUTION.values()
        self.needing_a_solution = [name for name, function in self._functions.items() if function in comparing]

    def fingerprints(self) -> dict[str, str]:
        """Of the reward models, so that a resume with another judge is refused."""
        return self._models.fingerprints()

    def model_bytes(self) -> int:
        """What the reward models will take on each device, once the first completions are scored."""
        return self._models.weight_bytes()

    def score(self, attempts: Sequence[Attempt]) -> list[dict[str, float | None]]:
        """Each attempt's unweighted rewards, by name. Every rank must call this, between steps.

        If a reward fails or hangs on one rank, all ranks stop here together, so the steps so far get a checkpoint.
        """
        values: list[dict[str, float | None]] = [{} for _ in attempts]
        with watching_rewards(self.world):
            self._models.load()
            for name, function in self._functions.items():
                calls = []
                for attempt in attempts:
                    context = attempt.messages if isinstance(function, ModelOutput) else attempt.row
                    if function is self._built_in.get(name):  # spares it copying a large row
                        context = {"solution": attempt.row.get("solution")}
                    calls.append(Call(attempt.text, context, attempt.place, attempt.number))
                for by_name, value in zip(values, call_reward(name, function, calls), strict=True):
                    by_name[name] = value
        return values

    def total(self, values: Mapping[str, float | None]) -> float | None:
        """The weighted sum, to which None adds 0. It is None if no reward applies."""
        return weighted_total(values, self.weights)

    def _find(self, source: str) -> tuple[str, Callable[..., Any]]:
        """The reward's name in the logs, and its function."""
        if source in self._built_in:
            return source, self._built_in[source]
        return users_reward(source) or self._models.output(source, "--reward", CHOICES, self._built_in)
