"""The first pass over a file of conversations: every record is checked, and what is odd is reported once."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from common.errors import UserError, list_problems
from common.flags import CommonFlags
from common.indexed_records import IndexedRecords
from common.run_folder import file_fingerprint
from common.scan import scan
from common.world import World
from recipes.onegen.rows import RowMaker

REMARKS = {
    "cut": "are longer than max_length, and are cut",
    "joined": "tokenize differently in segments, as they train, than as one text",
    "system": "have a system message, which this templator drops",
    "endless": "do not finish with an end token, so the model will not learn to stop. Add --append-eos",
    "untaught": "have no target within max_length",
    "markerless": "have no marker in an answer within max_length, and are dropped",
    "repeated": "repeat a uid, and replace the earlier document",
    "absent": "name a positive that is not among the documents",
    "unopposed": 'have a marker without negatives, which is not trained. "negative": [[null]] draws them at random',
}


def scan_conversations(
    records: IndexedRecords,
    maker: RowMaker,
    measure: Callable[[Any], list[Any]],
    key: Any,
    cfg: CommonFlags,
    world: World,
) -> list[Any]:
    """`measure` of each record's value. A collective."""

    def measure_or_complain(record: int) -> list[Any] | str:
        try:
            return measure(records.value(record))
        except UserError as error:
            return str(error)

    code = [file_fingerprint(path) for path in sorted(Path(inspect.getfile(RowMaker)).parent.glob("*.py"))]
    key = [key, records.fingerprint, maker.vocabulary.fingerprint(), sorted(maker.stop_ids), vars(maker.form), code]
    measured = scan(records.path.name, len(records), measure_or_complain, lambda record: (), key, cfg, world)
    if problems := [f"{records.place(n)}: {one}" for n, one in enumerate(measured) if isinstance(one, str)]:
        raise UserError(list_problems(f"{len(problems)} of {len(measured)} records are bad:", problems))
    return measured


def describe(records: IndexedRecords, what: str, lengths: Any, remarks: list[list[str]]) -> str:
    shortest, median, longest = np.percentile(lengths, [0, 50, 100])
    lines = [f"{records.path}: {what}. Lengths: {shortest:.0f} to {longest:.0f}, median {median:.0f}."]
    for name, text in REMARKS.items():
        if found := [number for number, own in enumerate(remarks) if name in own]:
            lines.append(f"warning: {len(found):,} records {text}. The first: {records.place(found[0])}")
    return "\n".join(lines)
