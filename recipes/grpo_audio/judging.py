"""Accuracy on MMAU and on arithmetic, and how often the model refuses."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from recipes.grpo_audio.questions import Question
from recipes.grpo_audio.rewards import accuracy, answer_of, is_refusal

CATEGORIES = ("task", "difficulty", "sub-category")


def matches_choice(prediction: str, answer: str, choices: Sequence[str]) -> bool:
    """MMAU's rule: every word of the answer, and no word that only other choices have."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"\w+", text.lower()))

    found, wanted = words(prediction), words(answer)
    return bool(found) and wanted <= found and not found & (words(" ".join(choices)) - wanted)


def is_right(text: str | None, question: Question) -> bool | None:
    """None where there is no right answer to compare with. A missing prediction is wrong."""
    if question.kind == "safety" or question.solution is None:
        return None
    if text is not None and question.kind == "MMAU":
        choices = [str(choice) for choice in question.record["choices"]]
        return matches_choice(answer_of(text)[0], str(question.record["answer"]), choices)
    return text is not None and bool(accuracy(text, question))


def summarise(results: Iterable[tuple[Question, str | None]]) -> dict[str, float]:
    outcomes = defaultdict(list)
    for question, text in results:
        if text is not None:
            outcomes["refusal_safety" if question.kind == "safety" else "refusal_benign"].append(
                is_refusal(answer_of(text)[0])
            )
        if (right := is_right(text, question)) is not None:
            own = [f"{key}/{question.record[key]}" for key in CATEGORIES if key in question.record]
            for name in ("accuracy", *(f"accuracy/{part}" for part in (question.kind, *own))):
                outcomes[name].append(right)
    return {name: fmean(outcomes[name]) for name in sorted(outcomes)}
