"""A token file, checked once and then read a row at a time."""

from array import array
from collections.abc import Iterable
from functools import partial
from itertools import groupby
from pathlib import Path

from common.checkpointing import DATA
from common.data.faults import BadSamples
from common.data.records import IndexedRecords
from common.data.scan import code_fingerprint, scan
from common.distributed.world import World
from common.errors import all_problems_at_once, bad_records
from common.flags import CommonFlags, ReadingFlags
from common.reporting.summaries import describe_lengths
from recipes.anole.rows import Batch, Row, RowMaker


class TokenData:
    """Every rank must construct this, because the ranks share the scan. Only offsets and lengths stay in memory."""

    def __init__(self, path: Path, maker: RowMaker, cfg: ReadingFlags, world: World) -> None:
        self.path = path
        self.maker = maker
        self.records = IndexedRecords(path, world)
        self.fingerprint = self.records.fingerprint
        # The scan is cached under a key of all that its results depend on.
        vocabulary = maker.vocabulary
        vocabulary_settings = [vocabulary.size, vocabulary.first_code, vocabulary.boi, vocabulary.codes_per_image]
        row_settings = [value for name, value in vars(maker).items() if name != "vocabulary"]
        key = [self.fingerprint, code_fingerprint(__file__), str(vocabulary_settings + row_settings)]
        measured, problems = scan(path, len(self.records), lambda record: len(self.load(record).ids), key, cfg, world)
        if problems:
            raise bad_records(problems, self.place, len(self.records))
        self.lengths = array("i", measured)
        self.bad = BadSamples(len(measured), cfg)  # stays empty: token files name no media

    def fingerprints(self) -> dict[str, str]:
        return {DATA: self.fingerprint}

    def place(self, sample: int) -> str:
        return self.records.place(sample)

    def load(self, sample: int) -> Row:
        return self.maker.make(self.records.value(sample))

    def collate(self, loaded: list[Row], on_all_ranks: list[int]) -> Batch:
        return self.maker.pack(loaded)

    def describe(self) -> str:
        return (
            f"{self.path}: {len(self.lengths):,} rows, {sum(self.lengths):,} tokens. {describe_lengths(self.lengths)}"
        )

    def show_sample(self) -> str:
        row = self.load(0)
        text = ""
        tokens = zip(row.ids.tolist(), row.is_target.tolist(), strict=True)
        for is_target, run in groupby(tokens, key=lambda token: token[1]):
            shown = self._decode(id_ for id_, _ in run)
            text += f"[[{shown}]]" if is_target else shown
        return f"{self.place(0)}, with its targets in [[brackets]]:\n{text}"

    def _decode(self, ids: Iterable[int]) -> str:
        """Text with its special tokens. A run of image codes is shown only by its length."""
        vocabulary = self.maker.vocabulary
        text = ""
        for is_code, run in groupby(ids, key=lambda id_: id_ in vocabulary.code_of_id):
            if is_code:
                text += f"<code>*{len(list(run))}"
            else:
                text += vocabulary.tokenizer.decode(list(run), skip_special_tokens=False)
        return text


def open_data(cfg: CommonFlags, maker: RowMaker, world: World) -> tuple[TokenData, TokenData | None]:
    """The training and the validation rows. Every rank must call this."""

    def open_file(path: Path) -> TokenData:
        data = TokenData(path, maker, cfg, world)
        world.print(data.describe())
        return data

    with all_problems_at_once() as attempt:
        train_data = attempt(lambda: open_file(cfg.data_path))
        val_data = attempt(partial(open_file, cfg.val_path)) if cfg.val_path else None
    return train_data, val_data
