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
    record: int  # within the group
    marker: int
    positive: Marker
    negatives: list[Marker]


def draw_group(
    records: Sequence[Sequence[Query]], marker_counts: Sequence[int], most: int, negatives: int, random: RandomState
) -> list[Anchor]:
    """At most `most` anchors a record. No negative is another anchor's negative, or any anchor's positive."""
    anchors = []
    for record, queries in enumerate(records):
        drawn = [
            query.positives[random.randint(len(query.positives))] if query.positives else None for query in queries
        ]
        eligible = [Anchor(record, n, found, []) for n, found in enumerate(drawn) if found and queries[n].negatives]
        anchors += [eligible[n] for n in sorted(random.permutation(len(eligible))[:most])]

    taken = {anchor.positive for anchor in anchors}
    for anchor in anchors:
        listed = iter(records[anchor.record][anchor.marker].negatives)
        while len(anchor.negatives) < negatives:
            candidate = next(filter(None, listed), None)
            if candidate is None:
                document = random.randint(len(marker_counts))
                candidate = Marker(document, random.randint(marker_counts[document]))
            if candidate not in taken:
                taken.add(candidate)
                anchor.negatives.append(candidate)
    return anchors
