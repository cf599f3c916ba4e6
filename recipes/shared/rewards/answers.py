"""Finding the answer in a completion or in a solution."""

import re
import unicodedata

from recipes.shared.rewards.written_numbers import BOXED

BLOCK = r"(?:(?!</?(?:think|answer)>).)*"  # text without any of the four tags
MANY_MARKS = re.compile(r"([^\w\x00-\x7f]{64})")  # normalising an endless run of accents in one piece is quadratic

ONLY_A_LETTER = re.compile(r"\W*([A-Za-z])\W*")
STATED_LETTER = re.compile(r"(?i:answer|choice|option)(?: is)?[\s:(\[]+([A-Z])\b")
LEADING_LETTER = re.compile(r"[(\[]?([A-Z])(?:[.:)\]](?:\s|$)|\n| - )")
SECOND_LETTER = re.compile(r"[.)\]]?\s*(?:,|/|or|and)\s*[(\[]?[A-HJ-Z]\b")  # I is more often the pronoun


def answer_of(text: str) -> tuple[str, bool]:
    """Returns the answer, and whether it stood in <answer> tags. An answer inside the thinking does not count."""
    _, _, text = text.rpartition("</think>")
    tagged, end, _ = text.partition("<answer>")[2].partition("</answer>")
    return (tagged if end else text).strip(), bool(end)


def composed(text: str) -> str:
    """macOS may save an accent apart from its letter. The tokenizer joins them, so the model writes them joined."""
    return "".join(unicodedata.normalize("NFC", piece) for piece in MANY_MARKS.split(text))


def thinks_then_answers(text: str) -> bool:
    """Whether the whole text is one <think> block and then one <answer> block."""
    return bool(re.fullmatch(rf"<think>{BLOCK}</think>\s*<answer>{BLOCK}</answer>", text, re.DOTALL))


def find_choice(answer: str) -> str | None:
    """The capital letter of the option that the answer picks. None for "A dog barks." and for "A or B"."""
    if boxes := BOXED.findall(answer):
        answer = re.sub(r"\\[a-z]+|[{}]", "", boxes[-1])
    answer = re.sub(r"[*$`]", "", answer).strip()  # Markdown's and LaTeX's marks
    if alone := ONLY_A_LETTER.fullmatch(answer):
        return alone[1].upper()

    statements = list(STATED_LETTER.finditer(answer))
    # "The answer is B, since option A is too small" picks B.
    verdicts = [found for found in statements if found[0].lower().startswith("answer")]
    found = verdicts[-1] if verdicts else LEADING_LETTER.match(answer)
    if found is None and len({statement[1] for statement in statements}) == 1:
        found = statements[0]
    if found is None or SECOND_LETTER.match(answer, found.end(1)):
        return None
    return found[1]
