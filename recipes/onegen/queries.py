"""The training or validation file: conversations whose markers name their documents."""

from array import array
from pathlib import Path
from typing import Any

from common.checkpointing import DATA
from common.data.faults import BadSamples
from common.data.records import IndexedRecords
from common.distributed.world import World
from common.errors import BadData, UserError
from common.flags import ReadingFlags
from recipes.onegen.documents import Documents
from recipes.onegen.rows import Row, RowMaker
from recipes.onegen.sampling import Query
from recipes.onegen.scanning import describe, refusal, scan_conversations
from recipes.onegen.templators import parse_conversation, role_of


def answers_of(record: dict[str, Any]) -> list[dict[str, Any]]:
    return [message for message in record["messages"] if role_of(message) == "assistant"]


class Queries:
    """Making one is a collective: the ranks share the scan."""

    def __init__(self, path: Path, maker: RowMaker, documents: Documents, cfg: ReadingFlags, world: World) -> None:
        self.maker, self.documents, self.records = maker, documents, IndexedRecords(path, world)
        key = ["queries", documents.records.fingerprint, vars(documents.maker.form)]
        measured, problems = scan_conversations(self.records, maker, self._measure, key, cfg, world)
        if problems:
            raise refusal(self.records, problems, [one[-1] if one else [] for one in measured], rest=None)
        *columns, remarks = zip(*measured, strict=True)
        self.own_lengths, self.marker_counts, self.eligible_counts = (array("i", column) for column in columns)
        self.lengths = self.own_lengths
        # A file that names no positive at all is for generation alone, which is no mistake.
        self.has_lost_every_anchor = not any(self.eligible_counts) and any(
            "absent" in own or "unopposed" in own for own in remarks
        )
        self.bad = BadSamples(len(self.lengths), cfg)  # stays empty: there are no media
        counts = f"{len(self.lengths):,} records with {sum(self.marker_counts):,} markers"
        counts += f", of which {sum(self.eligible_counts):,} can be anchors"
        self.description = describe(self.records, counts, self.lengths, remarks)

    def expect_draws(self, most_anchors: int, negatives: int, group_size: int) -> None:
        """Check that the documents can supply any group, and count a record's documents into `lengths`."""
        anchors, documents = [min(count, most_anchors) for count in self.eligible_counts], self.documents
        needed = sum(sorted(anchors)[-group_size:]) * (1 + negatives)
        if negatives and needed > documents.first_markers[-1]:
            raise BadData(
                f"a group of {self.records.path} may need {needed} distinct positives and negatives, but "
                f"{documents.records.path} has {documents.first_markers[-1]} markers. Lower --n-neg-per-pos, "
                "--n-pos-per-sent or --group-size."
            )
        per_anchor = round((1 + negatives) * sum(documents.lengths) / len(documents.lengths))
        self.lengths = array("i", (own + n * per_anchor for own, n in zip(self.own_lengths, anchors, strict=True)))

    def fingerprints(self) -> dict[str, str]:
        return {DATA: self.records.fingerprint, "document file": self.documents.records.fingerprint}

    def place(self, sample: int) -> str:
        return self.records.place(sample)

    def load(self, sample: int) -> Row:
        return self.maker.make(parse_conversation(self.records.value(sample)))

    def queries(self, sample: int) -> list[Query]:
        """One for each marker that survives the cut."""
        record: Any = self.records.value(sample)
        answers = answers_of(record)
        if all(answer.get("positive") for answer in answers):  # then the lists tell the counts, without tokenizing
            counts = [len(answer["positive"]) for answer in answers]
        else:
            counts = self.load(sample).markers_by_answer
        return self._parse(answers, counts)[: self.marker_counts[sample]]

    def show_sample(self) -> str:
        shown = [(self.place(0), self.maker.show(self.load(0)))]
        shown.append((self.documents.place(0), self.documents.maker.show(self.documents.row(0))))
        return "\n".join(f"{place}, with its targets in [[brackets]]:\n{text}" for place, text in shown)

    def _parse(self, answers: list[dict[str, Any]], counts: list[int]) -> list[Query]:
        queries = []
        for answer, count in zip(answers, counts, strict=True):
            if count and "positive" not in answer:
                raise UserError("an answer with markers needs `positive`, which may be an empty list.")
            lists = [answer.get(key) or [None] * count for key in ("positive", "negative")]
            for key, entries in zip(("positive", "negative"), lists, strict=True):
                if not isinstance(entries, list) or len(entries) != count:
                    raise UserError(f"an answer has {count} markers, so `{key}` must be a list of {count} entries.")
            for pair in zip(*lists, strict=True):
                references = [[] if one is None else one if isinstance(one, list) else [one] for one in pair]
                queries.append(Query(*([self.documents.find(one) for one in some] for some in references)))
        return queries

    def _measure(self, value: Any) -> list[Any]:
        row = self.maker.make(parse_conversation(value), with_remarks=True)
        queries = self._parse(answers_of(value), row.markers_by_answer)[: len(row.markers)]
        remarks = {
            "untaught": not row.is_target.any(),
            "absent": any(None in query.positives for query in queries),
            "unopposed": any(any(query.positives) and not query.negatives for query in queries),
        }
        eligible = sum(bool(any(query.positives) and query.negatives) for query in queries)
        return [len(row.ids), len(row.markers), eligible, row.remarks + [name for name in remarks if remarks[name]]]
