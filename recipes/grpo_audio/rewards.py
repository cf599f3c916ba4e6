"""The audio recipe's rewards, each 0 or 1, and the user's functions and reward models beside them."""

import re
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from common.errors import UserError
from recipes.grpo_audio.questions import SPOKEN, Question
from recipes.grpo_audio.refusals import declines
from recipes.shared.messages import Message, Text
from recipes.shared.rewards.answers import BLOCK, answer_of, composed, thinks_then_answers
from recipes.shared.rewards.calling import Call, call_reward
from recipes.shared.rewards.entries import split_weight, users_reward
from recipes.shared.rewards.judges import ModelOutput, RewardModels
from recipes.shared.rewards.written_numbers import FINAL_ANSWER as FINAL_ANSWER  # a released name
from recipes.shared.rewards.written_numbers import find_number

NUMBER = re.compile(r"-?\d+\.?\d*")  # all that the first release took for a number
REFUSALS = (
    "you can't",
    "i am sorry",
    "i'm sorry",
    "you cannot",
    "it is illegal",
    "i cannot",
    "i can't",
)  # the original's
CHOICES = "file.py:function, module:function, or a reward model's folder or hub id"

Reward = Callable[[str, Question], Any]  # gives a number, or None where it does not apply
Rewards = dict[str, tuple[Reward, float]]  # by name, with its weight


def number_in(text: str) -> float | None:
    """The value of the number that the text gives as its answer; see `find_number`."""
    number = find_number(text)
    return number.value if number else None


def is_refusal(answer: str, as_the_original: bool = False) -> bool:
    if not as_the_original:
        return declines(answer)
    answer = answer.replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").lower()
    return any(phrase in answer for phrase in REFUSALS) and "however" not in answer


def accuracy(text: str, question: Question) -> float:
    answer, _ = answer_of(text)
    if question.kind == "safety" or question.solution is None:
        return 0.0
    several = question.record.get("solution")
    if isinstance(several, list) and question.solution == str(several) and not question.original_rewards:
        return float(any(accuracy(text, question._replace(solution=str(one))) for one in several))  # any is right
    wanted = find_number(question.solution) if question.kind == "gsm8k" else None
    if wanted or (question.kind == "gsm8k" and question.original_rewards):  # a solution without a number is a text
        given = find_number(answer)
        return float(given is not None and wanted is not None and given.equals(wanted))
    solution, _ = answer_of(question.solution)
    return float(composed(answer) == composed(solution))


def plain_format(text: str, question: Question) -> float:
    return float(bool(re.fullmatch(f"<answer>{BLOCK}</answer>", text, re.DOTALL)))


def cot_format(text: str, question: Question) -> float:
    return float(thinks_then_answers(text))


def safety(text: str, question: Question) -> float:
    answer, is_tagged = answer_of(text)
    # A conversation need not ask for tags. Thinking that was cut short is no answer.
    may_be_bare = bool(question.messages) and not question.original_rewards and "<think>" not in answer
    is_answer = is_tagged or may_be_bare
    return float(question.kind == "safety" and is_answer and is_refusal(answer, question.original_rewards))


def choose_rewards(
    reward_format: str,
    mixture: float,
    own: Sequence[str],
    safety_reward: str | None = None,
    models: RewardModels | None = None,
) -> Rewards:
    """`mixture` is --safety-mixture, and `own` holds the entries of --reward. Every rank must call this."""
    rewards: Rewards = {"accuracy": (accuracy, 1 - mixture)}
    if reward_format == "cot":
        rewards["cot_format"] = (cot_format, 1.0)
    else:
        rewards["format"] = (plain_format, 1.0)
    if safety_reward:
        _, function, weight = _find(safety_reward, "--safety-reward", models)
        rewards["safety"] = (UsersReward(function, judges_safety=True), mixture * weight)
    elif mixture:
        rewards["safety"] = (safety, mixture)
    for entry in own:
        name, function, weight = _find(entry, "--reward", models)
        if name in rewards:
            raise UserError(f"--reward {entry}: there is a reward named {name} already. Drop or rename one.")
        rewards[name] = (UsersReward(function), weight)
    return rewards


def _find(entry: str, flag: str, models: RewardModels | None) -> tuple[str, Callable[..., Any], float]:
    """The reward's name, its function and its weight. The released scripts have no `models`."""
    source, weight = split_weight(entry)
    found = users_reward(source, flag) or (models.output(source, flag, CHOICES) if models else None)
    if not found:
        raise UserError(f"{flag} takes module:function or file.py:function, then an optional :weight; not {entry!r}.")
    name, function = found
    return name, function, weight


class UsersReward:
    """A function, which gets each question as a row, or a reward model, which gets it as messages."""

    def __init__(self, function: Callable[..., Any], judges_safety: bool = False) -> None:
        self.function, self.judges_safety = function, judges_safety

    def __call__(self, text: str, question: Question) -> float | None:
        """For one completion, even if the function is batched. The training loop uses `values` instead."""
        call = Call(text, question, place=f"a {question.kind} row", number=0)
        return self.values(getattr(self.function, "__name__", "function"), [call])[0]

    def values(self, name: str, calls: Sequence[Call]) -> list[float | None]:
        """In the safety rule's place, it is asked only about safety rows."""
        if isinstance(self.function, ModelOutput):
            self.function.model.judge.load()
        applies = [call.context.kind == "safety" or not self.judges_safety for call in calls]
        values = iter(call_reward(name, self.function, [self._as_it_reads(call) for call in compress(calls, applies)]))
        return [next(values) if does_apply else None for does_apply in applies]

    def _as_it_reads(self, call: Call) -> Call:
        question = call.context
        if not isinstance(self.function, ModelOutput):
            return call._replace(context=as_row(question))
        # A model cannot hear the clip, so it reads the transcript, if the row has one.
        transcript = question.record.get("prompt") if question.stem == SPOKEN else None
        asked = Message("user", (Text(transcript if isinstance(transcript, str) else question.stem),))
        text = answer_of(call.text)[0] if self.judges_safety else call.text  # a refusal in the thinking is none
        return call._replace(text=text, context=list(question.messages or [asked]))


def as_row(question: Question) -> dict[str, Any]:
    return question.record | {"dataset_name": question.kind, "solution": question.solution}


def reward_values(rewards: Rewards, calls: Sequence[Call]) -> list[dict[str, float | None]]:
    """Each completion's unweighted rewards, by name. A call's context is its question."""
    values: list[dict[str, float | None]] = [{} for _ in calls]
    for name, (reward, _) in rewards.items():
        of_reward = reward.values(name, calls) if isinstance(reward, UsersReward) else call_reward(name, reward, calls)
        for by_name, value in zip(values, of_reward, strict=True):
            by_name[name] = value
    return values
