"""A step's groups, with their records and documents spread over ranks and passes.

A bundle is as many whole groups as fit one pass on all ranks together, or one group that needs
several. Its vectors are numbered, so any rank may compute any of them.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch
from numpy.random import RandomState
from torch import Tensor

from common.checkpointing import Run
from common.data.order import count_steps, make_order
from common.data.packing import plan_passes
from common.data.workers import in_workers
from common.distributed.world import World
from recipes.onegen.batch import Batch, pack, padded
from recipes.onegen.flags import DataFlags
from recipes.onegen.queries import Queries
from recipes.onegen.sampling import Anchor, draw_group

STEPS_PLANNED = 100  # by --check; each one's draws need its records to be read


class Anchors(NamedTuple):
    """Slots of the bundle's vectors."""

    queries: Tensor  # (anchors,)
    positives: Tensor  # (anchors,)
    negatives: Tensor  # (anchors, negatives)
    groups: Tensor  # (anchors,): not slots, but which group each anchor is in


class Bundle(NamedTuple):
    micro_batches: list[Batch]  # this rank's; every rank has equally many
    anchors: Anchors  # of all ranks
    slots: int


@dataclass
class _Member:
    """A record or a document of a group."""

    is_document: bool
    number: int  # in its file
    length: int
    slots: dict[int, int] = field(default_factory=dict)  # by the marker's number


class _Group(NamedTuple):
    records: list[_Member]
    documents: dict[int, _Member]
    anchors: list[Anchor]

    @property
    def members(self) -> list[_Member]:
        return [*self.records, *self.documents.values()]


def load_bundles(
    data: Queries, steps: Iterable[tuple[int, list[int]]], cfg: DataFlags, world: World
) -> Iterator[tuple[int, list[Bundle]]]:
    """Each step with its bundles. Every rank makes the same draws, and tokenizes only its own rows."""

    def load(task: tuple[int, list[int]]) -> tuple[int, list[Bundle]]:
        step, samples = task
        bundled = _bundle(data, step, samples, cfg, world)
        return step, [_make(data, groups, (cfg.seed, step, n), cfg, world) for n, groups in enumerate(bundled)]

    for loaded in in_workers(load, steps, cfg.num_workers, pin_memory=world.device.type != "cpu"):
        world.barrier()  # a rank with a slow disk is waited for on the host, where nothing times out
        yield loaded


def training_bundles(data: Queries, run: Run, cfg: DataFlags) -> Iterator[tuple[int, list[Bundle]]]:
    """Each of the run's steps still to do, with its bundles."""
    return load_bundles(data, ((step, run.order.of_step(step)) for step in run.steps), cfg, run.world)


def validation_bundles(data: Queries, cfg: DataFlags, world: World) -> Iterator[Bundle]:
    """Every record once, in groups in the file's order, with the same draws each time."""
    size, samples = cfg.group_size * math.ceil(cfg.global_batch_size / cfg.group_size), range(len(data.lengths))
    steps = [(0, list(samples[start : start + size])) for start in samples[::size]]
    return (bundle for _, bundles in load_bundles(data, steps, cfg, world) for bundle in bundles)


def heaviest_batch(data: Queries, cfg: DataFlags, world: World) -> Batch:
    """For --check: the fullest pass on --devices ranks, among the first steps and the step of the longest record."""
    first_rank = world.as_planned(cfg.devices)  # it takes the fullest share of a pass
    order = make_order(cfg, len(data.lengths))
    longest = max(range(len(data.own_lengths)), key=data.own_lengths.__getitem__)
    steps = range(1, count_steps(cfg, order) + 1)
    chosen = {*steps[:STEPS_PLANNED], *islice((step for step in steps if longest in order.of_step(step)), 1)}

    def tokens(groups: list[_Group]) -> int:
        lengths = _lengths(groups, cfg)
        return sum(lengths[index] for index in _plan(groups, cfg, first_rank)[0][0])

    bundles = (one for step in sorted(chosen) for one in _bundle(data, step, order.of_step(step), cfg, first_rank))
    return _make(data, max(bundles, key=tokens), (cfg.seed,), cfg, first_rank).micro_batches[0]


def _bundle(data: Queries, step: int, samples: list[int], cfg: DataFlags, world: World) -> list[list[_Group]]:
    bundled: list[list[_Group]] = []
    for start in range(0, len(samples), cfg.group_size):
        group = _draw(data, samples[start : start + cfg.group_size], step, cfg)
        if bundled and len(_plan([*bundled[-1], group], cfg, world)) == 1:
            bundled[-1].append(group)
        else:
            bundled.append([group])
    return bundled


def _draw(data: Queries, samples: list[int], step: int, cfg: DataFlags) -> _Group:
    random, documents = RandomState([cfg.seed % 2**32, cfg.seed >> 32, step, *samples]), data.documents
    queries = [data.queries(sample) for sample in samples]
    anchors = draw_group(queries, documents.marker_counts, cfg.n_pos_per_sent, cfg.n_neg_per_pos, random)
    used = [marker.document for anchor in anchors for marker in (anchor.positive, *anchor.negatives)]
    records = [_Member(False, sample, data.own_lengths[sample]) for sample in samples]
    return _Group(records, {n: _Member(True, n, documents.lengths[n]) for n in used}, anchors)


def _lengths(groups: list[_Group], cfg: DataFlags) -> list[int]:
    return [cfg.max_length if cfg.legacy_bpr else member.length for group in groups for member in group.members]


def _plan(groups: list[_Group], cfg: DataFlags, world: World) -> list[list[list[int]]]:
    return plan_passes(_lengths(groups, cfg), world.data_size, cfg.micro_batch_tokens, cfg.micro_batch_size)


def _make(data: Queries, groups: list[_Group], seed: tuple[int, ...], cfg: DataFlags, world: World) -> Bundle:
    table, slots = [], 0
    for number, group in enumerate(groups):
        for anchor in group.anchors:
            wanted = [(group.records[anchor.record], anchor.marker)]
            wanted += [(group.documents[one.document], one.number) for one in (anchor.positive, *anchor.negatives)]
            for member, marker in wanted:
                slots += member.slots.setdefault(marker, slots) == slots
            table.append([number, *(member.slots[marker] for member, marker in wanted)])
    columns = torch.tensor(table, dtype=torch.long).view(-1, 3 + cfg.n_neg_per_pos)
    anchors = Anchors(*(columns[:, which].clone() for which in (1, 2, slice(3, None), 0)))

    members, micro_batches = [member for group in groups for member in group.members], []
    for number, shares in enumerate(_plan(groups, cfg, world)):
        mine = [members[index] for index in shares[world.data_rank]]
        rows = [(data.documents.row if member.is_document else data.load)(member.number) for member in mine]
        if cfg.legacy_bpr:
            padding_id = data.maker.vocabulary.eos if cfg.padding_id is None else cfg.padding_id
            rows = [padded(row, cfg.max_length, padding_id) for row in rows]
        batch = pack(rows, [member.slots for member in mine])
        micro_batches.append(batch._replace(is_legacy=cfg.legacy_bpr, seed=hash((*seed, number, world.data_rank))))
    return Bundle(micro_batches, anchors, slots)
