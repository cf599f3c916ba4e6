"""A file of comparisons: two clips, their prompt, and for each dimension which is better."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from numpy.random import RandomState

from common.data.limits import as_text
from common.errors import BadData, UserError, describe_bad, list_problems, suggestion
from common.flags import notify
from recipes.shared.media_paths import require_local
from recipes.video_reward.table import Table, column_key, read_table

COLUMNS = ("path_A", "path_B", "prompt")
OVERALL = "Overall"
TIE, UNLABELLED = 0, 2
LABELS = {"a": 1, "b": -1, "same": TIE}
BLANKS = ("", "invalid", "nan", "na", "n/a", "null", "none")


class Clip(NamedTuple):
    name: str  # as the file gives it
    prompt: str


class Pair(NamedTuple):
    place: str
    clips: tuple[Clip, Clip]
    labels: tuple[int, ...]  # by dimension: 1 for A, -1 for B, TIE or UNLABELLED
    opinions: tuple[tuple[float, ...], ...]  # A's and B's scores, by dimension; 0 where missing


def clip_of(row: dict[str, str], column: str) -> Clip:
    if not (name := row.get(column_key(column), "").strip()):
        raise UserError(f"{column} is empty.")
    require_local(name)
    return Clip(name, as_text(row.get("prompt", ""), "the prompt"))


def dimensions_in(table: Table) -> list[str]:
    """The columns that are mostly labels, and those that have opinion scores. `Overall` only if it is alone."""
    found = []
    for name in table.columns:
        key = column_key(name)
        cells = [cell for row in table.rows if (cell := row.get(key, "").strip().casefold()) not in BLANKS]
        if scored := re.fullmatch(r"mos[\s_-]a[\s_-](.+)", name, re.IGNORECASE):
            found.append(scored[1])
        elif key not in map(column_key, (*COLUMNS, "A_model", "B_model", "")):
            if 2 * (labels := sum(cell in LABELS for cell in cells)) > len(cells):
                found.append(name)
            elif labels:
                notify(
                    f"warning: only {labels:,} of the {len(cells):,} cells under {name} are A, B or same, so it is "
                    "no dimension. Correct the others, or name all dimensions with --eval-dim."
                )
    by_key = {column_key(name): name for name in reversed(found)}
    # The usual three keep their spelling, since it names their tokens.
    names = [key.upper() if key in ("vq", "mq", "ta") else by_key[key] for key in dict.fromkeys(map(column_key, found))]
    return [name for name in names if column_key(name) != column_key(OVERALL)] or names


class PairFile:
    def __init__(self, path: Path) -> None:
        self.path, self.table = path, read_table(path, COLUMNS)

    def has(self, column: str) -> bool:
        return column_key(column) in map(column_key, self.table.columns)

    def pairs(self, dimensions: Sequence[str]) -> tuple[list[Pair], str]:
        """With a count of the labels."""
        for name in dimensions:
            if not (self.has(name) or self.has(f"MOS_A_{name}")):
                raise BadData(
                    f"{self.path} has no column {name}. See --eval-dim.{suggestion(name, self.table.columns)}"
                )
        pairs, problems, strays = [], list(self.table.problems), []
        keys = [column_key(name) for name in dimensions]
        for place, row in zip(self.table.places, self.table.rows, strict=True):
            cells = [row.get(key, "").strip().casefold() for key in keys]
            strays += [f"{place}: {cell!r}" for cell in cells if cell not in LABELS and cell not in BLANKS]
            try:
                opinions = tuple(tuple(_opinion(row, f"mos_{side}_{key}") for key in keys) for side in "ab")
                clips = clip_of(row, "path_A"), clip_of(row, "path_B")
                pairs.append(Pair(place, clips, tuple(LABELS.get(cell, UNLABELLED) for cell in cells), opinions))
            except UserError as error:
                problems.append(f"{place}: {error}")
        if problems:
            raise BadData(describe_bad(problems, len(pairs) + len(problems)), rest=(pairs, ""))
        lines = [f"{self.path}: {len(pairs):,} pairs."]
        for name, counts in zip(
            dimensions, map(Counter, zip(*(pair.labels for pair in pairs), strict=True)), strict=True
        ):
            lines.append(
                f"  {name}: A {counts[1]:,}, B {counts[-1]:,}, same {counts[TIE]:,}, none {counts[UNLABELLED]:,}"
            )
        if bare := sum(not pair.clips[0].prompt.strip() for pair in pairs):
            lines.append(f"warning: {bare:,} pairs have no prompt.")
        if strays:
            lines.append(
                list_problems(f"warning: {len(strays):,} labels are not A, B or same, and count as none:", strays)
            )
        return pairs, "\n".join(lines)


def _opinion(row: dict[str, str], key: str) -> float:
    if (cell := row.get(key, "").strip()).casefold() in BLANKS:
        return 0.0
    try:
        score = float(cell.replace(",", "."))
    except ValueError:
        score = math.nan
    if not (score == 0 or 1 <= score <= 5):
        raise UserError(f"{key} must be a score from 1 to 5, or blank; not {cell!r}.")
    return score


def check_labels_suit(loss_type: str, pairs: Sequence[Pair]) -> None:
    """Refuse data on which a loss would learn nothing, or fall without bound."""
    cells: list[Any] = [(pair.place, *cell) for pair in pairs for cell in zip(pair.labels, *pair.opinions, strict=True)]
    wins = [(place, label * (a - b) if a and b else 0) for place, label, a, b in cells if abs(label) == 1]
    if loss_type == "scaled" and (contrary := [place for place, margin in wins if margin < 0]):
        raise UserError(list_problems("--loss-type scaled has no minimum where the winner's score is lower:", contrary))
    if loss_type == "scaled" and not any(margin for _, margin in wins):
        raise UserError("--loss-type scaled needs wins with two different MOS_A_<dim> and MOS_B_<dim> scores.")
    if loss_type == "reg" and not any(a or b for _, _, a, b in cells):
        raise UserError("--loss-type reg needs scores in MOS_A_<dim> and MOS_B_<dim> columns.")
    if loss_type != "reg" and not (wins or (loss_type == "btt" and any(cell[1] == TIE for cell in cells))):
        raise UserError("no training pair has a label to learn from.")


def split_by_prompt(pairs: Sequence[Pair], fraction: float, seed: int) -> tuple[list[Pair], list[Pair]]:
    """Training and validation pairs. Whole prompts are held out until they have at least `fraction` of the pairs."""

    def prompt_of(pair: Pair) -> str:
        return " ".join(pair.clips[0].prompt.casefold().split()) or pair.place  # without prompts, any split will do

    counts, wanted, held_out = Counter(map(prompt_of, pairs)), math.ceil(round(fraction * len(pairs), 6)), set()
    prompts = sorted(counts)
    for number in RandomState([seed % 2**32, seed >> 32]).permutation(len(prompts)):
        if wanted > 0:
            held_out.add(prompts[number])
            wanted -= counts[prompts[number]]
    if len(held_out) == len(prompts):
        raise UserError("there are too few prompts to hold any out. Give --val-fraction 0, or --val-path.")
    return [one for one in pairs if prompt_of(one) not in held_out], [
        one for one in pairs if prompt_of(one) in held_out
    ]
