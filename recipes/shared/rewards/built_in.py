"""The rewards that --reward takes by name. Each runs from 0 to 1, and is None for a row without a usable solution."""

import re
from typing import Any

from recipes.shared.rewards.answers import answer_of, composed, find_choice, thinks_then_answers
from recipes.shared.rewards.boxes import find_boxes, matched_overlap
from recipes.shared.rewards.written_numbers import BOXED, FINAL_ANSWER, WrittenNumber, find_number, is_only_a_number

Row = dict[str, Any]

# A constant, a function, or a variable in a sum: with one of these, an answer's last number is not its value.
SYMBOLS = re.compile(
    r"\\(?:pi|sqrt|infty|sin|cos|tan|log|ln)(?![a-z])|[π√∞]"
    r"|(?<![a-zA-Z'])(?!(?<=\d)e)[a-z](?:\^\d)? ?[-+] ?\d"  # but not the e of 1e-7
    r"|\d ?[-+] ?\d*[a-z]\b"
)


def exact(text: str, row: Row) -> float | None:
    if not (wanted := _right_answers(row)):
        return None
    answer, _ = answer_of(text)
    return float(composed(answer) in map(composed, wanted))


def number(text: str, row: Row) -> float | None:
    wanted = [found for found in map(_plain_number, _right_answers(row)) if found is not None]
    if not wanted:
        return None
    answer, _ = answer_of(text)
    given = _plain_number(answer)
    return float(given is not None and any(given.equals(one) for one in wanted))


def choice(text: str, row: Row) -> float | None:
    wanted = [letter for letter in map(find_choice, _right_answers(row)) if letter is not None]
    if not wanted:
        return None
    answer, _ = answer_of(text)
    return float(find_choice(answer) in wanted)


def iou(text: str, row: Row) -> float | None:
    solution, _ = answer_of(str(row.get("solution")))  # Python prints a list of coordinates as a model writes it
    wanted = [box for box in find_boxes(solution) if box.area]
    if not wanted:
        return None
    answer, _ = answer_of(text)
    return matched_overlap(find_boxes(answer), wanted)


def tagged_format(text: str, row: Row, opens_thinking: bool = False) -> float:
    """With `opens_thinking`, the prompt has written <think> already."""
    return float(thinks_then_answers("<think>" + text if opens_thinking else text))


def is_a_number(solution: str) -> bool:
    """Whether it is nothing but a number, or marks one as its result. "B-52 bomber" and "3:30" are texts."""
    answer, _ = answer_of(solution)
    *_, result = BOXED.findall(answer) or re.split(f"{FINAL_ANSWER}|####", answer)
    return is_only_a_number(result) and not SYMBOLS.search(result)


def _plain_number(text: str) -> WrittenNumber | None:
    """None also if the result is an expression, such as 3π or 2x + 1. The working before it may have any."""
    boxes = BOXED.findall(text)
    *_, result = boxes or re.split(r"\n|=|≈|\\approx|####|\bis\b", text.strip())
    return None if SYMBOLS.search(result) else find_number(text)


def _right_answers(row: Row) -> list[str]:
    """A solution that is a list names several answers, any of which is right."""
    solution = row.get("solution")
    if isinstance(solution, dict):  # as verl keeps it
        solution = solution.get("ground_truth")
    answers = []
    for one in solution if isinstance(solution, list | tuple) else [solution]:
        if isinstance(one, float) and one.is_integer():  # a table's column of numbers makes 72.0 of 72
            one = int(one)
        answer, _ = answer_of(str(one) if isinstance(one, str | int | float) else "")
        if answer:
            answers.append(answer)
    return answers


COMPARING_WITH_THE_SOLUTION = {"exact": exact, "number": number, "choice": choice, "iou": iou}


def rules_that_apply(solution: Any) -> list[str]:
    """Of those that compare with a solution."""
    return [name for name, rule in COMPARING_WITH_THE_SOLUTION.items() if rule("", {"solution": solution}) is not None]
