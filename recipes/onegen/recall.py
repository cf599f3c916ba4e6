"""Recall and mean reciprocal rank of a file's queries, against every marker of the documents."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.loader import to_device, validation_batches
from common.distributed.world import World
from common.flags import CommonFlags
from recipes.onegen.batch import Batch, pack_all_markers
from recipes.onegen.documents import Documents
from recipes.onegen.model import OneGen
from recipes.onegen.queries import Queries
from recipes.onegen.rows import Row

TIE = 1e-6  # a document this close to the best positive counts as ahead of it


class _Rows:
    """Some rows of a file, whose markers are numbered in turn."""

    def __init__(
        self, row_of: Callable[[int], Row], numbers: Sequence[int], lengths: Sequence[int], file: Queries | Documents
    ) -> None:
        self.row_of, self.numbers, self.bad = row_of, numbers, file.bad
        self.lengths = [lengths[number] for number in numbers]
        self.first_slots = list(accumulate((file.marker_counts[number] for number in numbers), initial=0))

    def place(self, sample: int) -> str:
        return f"row {self.numbers[sample]}"

    def load(self, sample: int) -> int:
        return sample

    def collate(self, loaded: list[int], on_all_ranks: list[int]) -> Batch:
        return pack_all_markers([self.row_of(self.numbers[n]) for n in loaded], [self.first_slots[n] for n in loaded])


@torch.no_grad()
def retrieval_scores(model: OneGen, data: Queries, cfg: CommonFlags, world: World) -> dict[str, float]:
    """Any of a query's positives is a hit. No more than one pass's document vectors are kept. A collective."""
    documents, device = data.documents, world.device
    records = [record for record, count in enumerate(data.marker_counts) if count]
    wanted = [set(filter(None, query.positives)) for record in records for query in data.queries(record)]
    pairs = [(query, marker) for query, markers in enumerate(wanted) for marker in markers]
    if not pairs:
        return {}

    def unit_vectors(batch: Batch) -> Tensor:
        return F.normalize(model(batch, vectors_only=True)[1], dim=-1, eps=1e-8)

    def on_every_rank(rows: _Rows) -> Tensor:
        vectors = torch.zeros(rows.first_slots[-1], model.width, device=device)
        for batch in (to_device(batch, device) for batch in validation_batches(rows, cfg, world)):
            vectors[batch.slots] = unit_vectors(batch)
        return world.sum(vectors)

    positive_rows = _Rows(documents.row, sorted({marker.document for _, marker in pairs}), documents.lengths, documents)
    first_slot = dict(zip(positive_rows.numbers, positive_rows.first_slots, strict=False))
    columns = [(query, first_slot[one.document] + one.number, documents.slot(one)) for query, one in pairs]
    pair_queries, pair_rows, pair_slots = torch.tensor(columns, device=device).T
    queries = on_every_rank(_Rows(data.load, records, data.own_lengths, data))  # (queries, width)
    scores = (queries[pair_queries] * on_every_rank(positive_rows)[pair_rows]).sum(-1)
    best = queries.new_full((len(queries),), -torch.inf).scatter_reduce(0, pair_queries, scores, "amax")

    ahead = torch.zeros(len(queries), device=device)
    for batch in (to_device(batch, device) for batch in validation_batches(documents, cfg, world)):
        is_ahead = ~(queries @ unit_vectors(batch).T < best[:, None] - TIE)  # (queries, markers); NaN is ahead too
        pair, marker = (pair_slots[:, None] == batch.slots).nonzero().T
        is_ahead[pair_queries[pair], marker] = False
        ahead += is_ahead.sum(1)
    ranks = 1 + world.sum(ahead)[pair_queries.unique()].double()
    recalls = {f"val_recall@{k}": (ranks <= k).double().mean().item() for k in (1, 5)}
    return recalls | {"val_mrr": ranks.reciprocal().mean().item()}
