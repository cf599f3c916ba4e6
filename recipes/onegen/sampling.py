"""Drawing a group's anchors, positives and negatives."""

from collections.abc import Sequence
from typing import NamedTuple

from numpy.random import RandomState

from recipes.onegen.documents import Marker


class Query(NamedTuple):
    """What a record lists for one marker. None stands for null, or for a document that does not exist."""

    positives: list[Marker | None]  # alternatives
    negatives: list[Marker | None]  # hardest first


class Anchor(NamedTuple):
    """A record's marker that is trained to retrieve, with the positive and the negatives that were drawn for it."""

    record: int  # within the group
    marker: int  # within the record
    positive: Marker
    negatives: list[Marker]


def draw_group(
    records: Sequence[Sequence[Query]], marker_counts: Sequence[int], most: int, negatives: int, random: RandomState
) -> list[Anchor]:
    """Draws up to `most` anchors from each record. No negative is used twice, or is any anchor's positive."""
    anchors = []
    for record, queries in enumerate(records):
        eligible = []
        for marker, query in enumerate(queries):
            if not query.positives:
                continue
            positive = query.positives[random.randint(len(query.positives))]
            if positive and query.negatives:
                eligible.append(Anchor(record, marker, positive, negatives=[]))
        chosen = random.permutation(len(eligible))[:most]
        anchors += [eligible[index] for index in sorted(chosen)]

    taken = {anchor.positive for anchor in anchors}
    for anchor in anchors:
        query = records[anchor.record][anchor.marker]
        listed = (negative for negative in query.negatives if negative is not None)
        while len(anchor.negatives) < negatives:
            candidate = next(listed, None)
            if candidate is None:  # the list is used up, so draw from all documents
                document = random.randint(len(marker_counts))
                candidate = Marker(document, random.randint(marker_counts[document]))
            if candidate not in taken:
                taken.add(candidate)
                anchor.negatives.append(candidate)
    return anchors
