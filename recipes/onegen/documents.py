"""The document file, checked once and then read a record at a time."""

from array import array
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from common.data.faults import BadSamples
from common.data.records import IndexedRecords
from common.distributed.world import World
from common.errors import BadData, UserError
from common.flags import ReadingFlags
from recipes.onegen.batch import Batch, pack_all_markers
from recipes.onegen.rows import Row, RowMaker
from recipes.onegen.scanning import describe, refusal, scan_conversations
from recipes.onegen.templators import parse_conversation


class Marker(NamedTuple):
    document: int  # among those that are kept
    number: int  # within the document


def as_uid(value: Any, what: str) -> str:
    if type(value) is float and value.is_integer():  # pandas writes a column with gaps so
        value = int(value)
    if type(value) not in (str, int):
        raise UserError(f"{what} must be a string or a whole number, not {value!r}.")
    return str(value)


class Documents:
    """Those that have a marker. Making one is a collective: the ranks share the scan."""

    def __init__(self, path: Path, maker: RowMaker, cfg: ReadingFlags, world: World) -> None:
        self.maker, self.records = maker, IndexedRecords(path, world)
        measured, problems = scan_conversations(self.records, maker, self._measure, "documents", cfg, world)
        uids, lengths, kept, spelled, remarks = zip(*(one or ("", 0, 0, 0, []) for one in measured), strict=True)
        record_of: dict[str, int] = {}
        for record, uid in enumerate(uids):
            remarks[record].extend(["repeated"] * (uid in record_of and record not in problems))
            record_of[uid] = record
        self.lines = array("i", sorted(record for record in record_of.values() if kept[record]))
        if not (self.lines or problems):
            raise BadData(
                f"no document in {path} has {' or '.join(maker.form.markers)} in an answer, within max_length."
            )
        self.uids = [uids[record] for record in self.lines]
        self.lengths, self.marker_counts, self._spelled = (
            array("i", (column[record] for record in self.lines)) for column in (lengths, kept, spelled)
        )
        self.first_markers = array("q", accumulate(self.marker_counts, initial=0))  # numbers over all documents
        self._document_of = {uid: document for document, uid in enumerate(self.uids)}
        self.bad = BadSamples(len(self.uids), cfg)  # stays empty: there are no media
        if problems:
            raise refusal(self.records, problems, remarks, rest=self)
        counts = f"{len(self.uids):,} documents with {self.first_markers[-1]:,} markers"
        self.description = describe(self.records, counts, self.lengths, remarks)

    def find(self, reference: Any) -> Marker | None:
        """What `uid` or `uid-n` names. None for null, an unknown uid, or a marker that was cut off."""
        if reference is None:
            return None
        uid, number = as_uid(reference, "a reference"), "0"
        if uid not in self._document_of:
            uid, _, number = uid.rpartition("-")
        if (document := self._document_of.get(uid)) is None or not number.isdecimal():
            return None
        if int(number) >= self._spelled[document]:
            raise UserError(
                f"{reference!r} names marker {number}, but that document has {self._spelled[document]}, from 0."
            )
        return Marker(document, int(number)) if int(number) < self.marker_counts[document] else None

    def slot(self, marker: Marker) -> int:
        return self.first_markers[marker.document] + marker.number

    def place(self, sample: int) -> str:
        return self.records.place(self.lines[sample])

    def row(self, document: int) -> Row:
        return self.maker.make(parse_conversation(self.records.value(self.lines[document])))

    def load(self, sample: int) -> tuple[Row, int]:
        return self.row(sample), self.first_markers[sample]

    def collate(self, loaded: list[tuple[Row, int]], on_all_ranks: list[int]) -> Batch:
        return pack_all_markers([row for row, _ in loaded], [first for _, first in loaded])

    def _measure(self, value: Any) -> list[Any]:
        row = self.maker.make(parse_conversation(value), with_remarks=True)
        remarks = [name for name in row.remarks if name != "endless"] + ["markerless"] * (not row.markers)
        return [as_uid(value.get("uid"), "`uid`"), len(row.ids), len(row.markers), sum(row.markers_by_answer), remarks]
