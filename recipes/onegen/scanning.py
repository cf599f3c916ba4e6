"""The first pass over a file of conversations: every record is checked, and what is odd is reported once."""

from collections.abc import Callable, Sequence
from typing import Any

from common.data.records import IndexedRecords
from common.data.scan import Scanned, code_fingerprint, scan
from common.distributed.world import World
from common.errors import BadData, bad_records
from common.flags import ReadingFlags
from common.reporting.summaries import describe_lengths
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
    cfg: ReadingFlags,
    world: World,
) -> Scanned:
    """Applies `measure` to each record's value, and caches the results. Every rank must call this."""
    key = [key, records.fingerprint, maker.vocabulary.fingerprint(), sorted(maker.stop_ids), vars(maker.form)]
    key += [code_fingerprint(__file__)]
    return scan(records.path, len(records), lambda record: measure(records.value(record)), key, cfg, world)


def describe(records: IndexedRecords, what: str, lengths: Any, remarks: Sequence[list[str]]) -> str:
    return f"{records.path}: {what}. {describe_lengths(lengths)}{_warnings(records, remarks)}"


def refusal(records: IndexedRecords, problems: dict[int, str], remarks: Sequence[list[str]], rest: Any) -> BadData:
    """The error for the bad records. It includes the others' warnings, so that one round of edits can fix all."""
    return BadData(f"{bad_records(problems, records.place, len(records))}{_warnings(records, remarks)}", rest)


def _warnings(records: IndexedRecords, remarks: Sequence[list[str]]) -> str:
    warnings = ""
    for name, text in REMARKS.items():
        numbers = [number for number, record_remarks in enumerate(remarks) if name in record_remarks]
        if numbers:
            warnings += f"\nwarning: {len(numbers):,} records {text}. The first: {records.place(numbers[0])}"
    return warnings
