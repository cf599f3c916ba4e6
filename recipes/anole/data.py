"""A token file, checked once and then read a row at a time."""

import inspect
from array import array
from itertools import groupby
from pathlib import Path

import numpy as np

from common.errors import UserError, list_problems
from common.faults import BadSamples
from common.flags import CommonFlags
from common.indexed_records import IndexedRecords
from common.run_folder import file_fingerprint
from common.scan import scan
from common.world import World
from recipes.anole.rows import Batch, Row, RowMaker


class TokenData:
    """Making one is a collective: the ranks share the scan. Only offsets and lengths stay in memory."""

    def __init__(self, path: Path, maker: RowMaker, cfg: CommonFlags, world: World) -> None:
        self.path, self.maker, self.records = path, maker, IndexedRecords(path, world)
        self.fingerprint, v = self.records.fingerprint, maker.vocabulary
        key = [self.fingerprint, file_fingerprint(Path(inspect.getfile(RowMaker)))]  # people edit the code
        key += [str([v.size, v.first_code, v.boi, v.codes_per_image, *list(vars(maker).values())[1:]])]
        measured = scan(path.name, len(self.records), self._measure, lambda record: (), key, cfg, world)
        if problems := [f"{self.place(n)}: {one}" for n, one in enumerate(measured) if isinstance(one, str)]:
            raise UserError(list_problems(f"{len(problems)} of {len(measured)} records are bad:", problems))
        self.lengths = array("i", measured)
        self.bad = BadSamples(len(measured), cfg)  # stays empty: token files name no media

    def place(self, sample: int) -> str:
        return self.records.place(sample)

    def load(self, sample: int) -> Row:
        return self.maker.make(self.records.value(sample))

    def collate(self, loaded: list[Row], on_all_ranks: list[int]) -> Batch:
        return self.maker.pack(loaded)

    def describe(self) -> str:
        shortest, median, longest = np.percentile(self.lengths, [0, 50, 100])
        return (
            f"{self.path}: {len(self.lengths):,} rows, {sum(self.lengths):,} tokens. "
            f"Lengths: {shortest:.0f} to {longest:.0f}, median {median:.0f}."
        )

    def show_sample(self) -> str:
        row, v, text = self.load(0), self.maker.vocabulary, ""
        tokens = zip(row.ids.tolist(), row.is_target.tolist(), strict=True)
        for is_target, run in groupby(tokens, key=lambda token: token[1]):
            pieces = [
                (is_code, list(ids)) for is_code, ids in groupby((id_ for id_, _ in run), v.code_of_id.__contains__)
            ]
            shown = "".join(
                f"<code>*{len(ids)}" if is_code else v.tokenizer.decode(ids, False) for is_code, ids in pieces
            )
            text += f"[[{shown}]]" if is_target else shown
        return f"{self.place(0)}, with its targets in [[brackets]]:\n{text}"

    def _measure(self, record: int) -> int | str:
        """The row's length, or what is wrong with it."""
        try:
            return len(self.load(record).ids)
        except UserError as error:
            return str(error)
