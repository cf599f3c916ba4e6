"""A CSV file as spreadsheets save it, or JSON records with the same keys."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.errors import UserError, list_problems
from common.flags import notify
from common.records import read_records, read_text
from common.settings import suggestion

DELIMITERS = ",;\t|"
LINES_ABOVE_THE_HEADER = 50


class Table(NamedTuple):
    columns: list[str]  # as the file spells them
    places: list[str]  # of each row, for messages
    rows: list[dict[str, str]]  # by `column_key`


def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("\ufeff")).casefold()


def read_table(path: Path, *headers: Sequence[str]) -> Table:
    """The file must have all the columns of one of `headers`."""
    text = _read_text(path)
    table = _from_json(path) if re.match(r'\s*(\[\s*)?\{\s*"', text) else _from_csv(path, text, headers)
    keys = [column_key(name) for name in table.columns if name.strip()]
    if repeated := [name for name in table.columns if keys.count(column_key(name)) > 1]:
        raise UserError(f"{path} has the column {repeated[0]} twice.")
    if not _has_one_of(headers, table.columns):
        missing = next(name for name in headers[0] if column_key(name) not in keys)
        raise UserError(f"{path} has no column {missing}.{suggestion(missing, table.columns)}")
    if not table.rows:
        raise UserError(f"{path} holds no rows.")
    return table


def _read_text(path: Path) -> str:
    try:
        return read_text(path)
    except UserError:
        if not path.is_file():
            raise
        data = path.read_bytes()
        # A Western spreadsheet's accents stand alone. Runs of such bytes are another script's, or UTF-8.
        if re.search(rb"[\x80-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|[\x00\x81\x8d\x8f\x90\x9d]", data):
            raise
    notify(f"note: {path} is not UTF-8, and is read as Windows-1252.")
    return data.decode("cp1252")


def _has_one_of(headers: Sequence[Sequence[str]], cells: Sequence[str]) -> bool:
    return any(set(map(column_key, header)) <= set(map(column_key, cells)) for header in headers)


def _from_json(path: Path) -> Table:
    records = read_records(path)
    if strays := [place for place, value in records if not isinstance(value, dict)]:
        raise UserError(list_problems("these records are not objects:", strays))
    columns = {column_key(key): key for _, value in records for key in value}
    rows = [{column_key(key): "" if cell is None else str(cell) for key, cell in one.items()} for _, one in records]
    return Table(list(columns.values()), [place for place, _ in records], rows)


def _from_csv(path: Path, text: str, headers: Sequence[Sequence[str]]) -> Table:
    lines = io.StringIO(text, newline="").readlines()
    candidates = [(n, delimiter) for n in range(min(len(lines), LINES_ABOVE_THE_HEADER)) for delimiter in DELIMITERS]
    header_line, delimiter = next(
        (
            one
            for one in candidates
            if _has_one_of(headers, re.split(re.escape(one[1]), lines[one[0]].replace('"', "")))
        ),
        (0, max(DELIMITERS, key=text[:1000].count)),
    )
    is_spaced = f"{delimiter} " in "".join(lines[header_line : header_line + 1])
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    places, rows, problems, line = [], [], [], header_line + 1
    try:
        columns = [name.strip() for name in next(reader, [])]
        keys, line = [column_key(name) for name in columns], header_line + reader.line_num + 1
        for cells in reader:
            place, line = f"{path}, line {line}", header_line + reader.line_num + 1
            if not any(cell.strip() for cell in cells) or [column_key(cell) for cell in cells[:2]] == keys[:2]:
                continue  # files joined by `cat` repeat their header
            if any(cell.strip() for cell in cells[len(keys) :]):
                problems.append(f"{place}: {len(cells)} cells under {len(keys)} columns. Put the prompt in quotes.")
            places.append(place)
            rows.append({key: cell.replace("\r\n", "\n") for key, cell in zip(keys, cells, strict=False)})
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: bad CSV ({error}). Write a quote inside quotes twice.") from None
    if problems and _has_one_of(headers, columns):
        raise UserError(list_problems(f"{len(problems)} of {len(rows)} rows are bad:", problems))
    return Table(columns, places, rows)
