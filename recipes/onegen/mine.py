"""Copy a training file, with each marker's negatives replaced by those that a trained model finds hardest.

    python -m recipes.onegen.mine --load runs/mine --data-path train.jsonl --db-path db.jsonl --output hard.jsonl

It runs under torchrun too. If it is interrupted, run the same command again, on any number of devices.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.command_line import parse_flags
from common.distributed.job import errors_end_the_job
from common.distributed.world import World, join_world
from common.errors import UserError
from common.flags import ReadingFlags
from recipes.onegen.documents import Documents
from recipes.onegen.queries import Queries, answers_of
from recipes.onegen.search import Hit, Index, ensure_index
from recipes.onegen.tool_flags import ModelFlags
from recipes.shared.resumable_work import Pieces, require_new

RECORDS_PER_PIECE = 128


@dataclass
class Config(ModelFlags):
    data_path: Path
    """Training records. They need not have negatives yet."""
    db_path: Path
    """The documents."""
    output: Path
    """The training file to make."""
    index: Path | None = None
    """The index to use, or to make. Default: beside --output."""
    negatives: int = 16
    """How many to list. A group skips those it already has, so list more than n_neg_per_pos."""
    skip: int = 0
    """Leave out so many of the nearest, which are often positives that nobody listed."""


def main(cfg: Config, world: World) -> None:
    if cfg.negatives < 1 or cfg.skip < 0:
        raise UserError("--negatives must be at least 1, and --skip at least 0.")
    require_new(cfg.output)
    trained, index_path = cfg.open_model(world), cfg.index or cfg.output.with_suffix(".index.safetensors")
    query_maker, document_maker = trained.row_makers(cfg.workflow)
    documents = Documents(cfg.db_path, document_maker, ReadingFlags(), world)
    data = Queries(cfg.data_path, query_maker, documents, ReadingFlags(), world)
    ensure_index(index_path, trained, documents, world, "--index")
    index = Index(index_path, trained)

    def name_of(hit: Hit, barred: set[int]) -> str | None:
        """None too where `uid-n` is another document's uid."""
        found = documents.find(name := f"{hit.uid}-{hit.marker}" if hit.marker else hit.uid)
        return name if found and documents.uids[found.document] == hit.uid and found.document not in barred else None

    def mine(piece: range) -> Iterator[Any]:
        rows = [data.load(record) for record in piece]
        # No marker of a positive's document is a negative: it would fetch the same text.
        barred = [{one.document for one in query.positives if one} for n in piece for query in data.queries(n)]
        spare = max((sum(documents.marker_counts[n] for n in some) for some in barred), default=0)
        found = zip(index.search(trained.embed(rows), cfg.skip + cfg.negatives + spare), barred, strict=True)
        for number, row in zip(piece, rows, strict=True):
            record: Any = data.records.value(number)
            markers = [
                (answer, n, count)
                for answer, count in zip(answers_of(record), row.markers_by_answer, strict=True)
                for n in range(count)
            ]
            for (answer, n, count), (hits, positives) in zip(markers[: len(row.markers)], found, strict=False):
                if positives:
                    names = [name for hit in hits if (name := name_of(hit, positives))]
                    answer["negative"] = answer.get("negative") or [[] for _ in range(count)]
                    answer["negative"][n] = names[cfg.skip :][: cfg.negatives]
            yield record

    key = [trained.fingerprint, data.records.fingerprint, index.inputs, vars(query_maker.form), vars(cfg)]
    Pieces(cfg.output, key, len(data.lengths), RECORDS_PER_PIECE, world).write_lines("Mining", mine)
    world.print(f"{len(data.lengths):,} records are in {cfg.output}")


if __name__ == "__main__":
    with errors_end_the_job():
        flags = parse_flags(Config, __doc__)
        with join_world() as world:
            main(flags, world)
