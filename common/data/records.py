"""The user's JSON or JSON Lines file, read a record at a time. Only where each one lies is kept in memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from common.data.record_spans import Spans, find_spans
from common.data.text_files import NOT_UNICODE, parse_json
from common.distributed.world import World
from common.errors import BadData, UserError, describe_bad
from common.files import file_fingerprint


class Record(NamedTuple):
    place: str  # for messages: "data.json, record 3 (line 41)"
    value: Any


class IndexedRecords:
    """With a `world`, every rank must make one, and only rank 0 goes through the file."""

    def __init__(self, path: Path, world: World | None = None) -> None:
        def index() -> tuple[Spans, str] | BadData:
            try:
                return find_spans(path), file_fingerprint(path)
            except BadData as error:  # for every rank to raise
                return error

        if isinstance(found := world.on_main(index) if world else index(), BadData):
            raise found
        self.path, (self._spans, self.fingerprint) = path, found

    def __len__(self) -> int:
        return len(self._spans.starts)

    def place(self, record: int) -> str:
        return f"{self.path}, record {record} (line {self._spans.lines[record]})"

    def value(self, record: int) -> Any:
        with self.path.open("rb", buffering=0) as file:
            file.seek(self._spans.starts[record])
            content = file.read(self._spans.sizes[record])
        try:
            text = content.decode(self._spans.encoding)
        except UnicodeDecodeError:
            raise UserError(NOT_UNICODE) from None
        return parse_json(text.removeprefix("\ufeff").rstrip(), self._spans.lines[record])


def as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UserError("it must be an object.")
    return value


def read_records(path: Path, parse: Callable[[Any], Any] = lambda value: value) -> list[Record]:
    """All at once, each through `parse`, which may refuse it with a UserError."""
    file, records, problems = IndexedRecords(path), [], []
    for number in range(len(file)):
        try:
            records.append(Record(file.place(number), parse(file.value(number))))
        except UserError as error:
            problems.append(f"{file.place(number)}: {error}")
    if problems:
        raise BadData(describe_bad(problems, len(file)))
    return records
