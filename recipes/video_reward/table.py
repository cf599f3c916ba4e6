"""A CSV file as spreadsheets save it, or JSON records with the same keys."""

import csv
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from common.data.limits import MOST_TEXT_CHARACTERS
from common.data.records import as_object, read_records
from common.data.text_files import NotUnicode, open_text, read_lines
from common.errors import BadData, suggestion
from common.flags import notify

DELIMITERS = ",;\t|"
LINES_ABOVE_THE_HEADER = 50


class Table(NamedTuple):
    columns: list[str]  # as the file spells them
    places: list[str]  # of each row, for messages
    rows: list[dict[str, str]]  # by `column_key`
    problems: list[str]  # of the rows that are left out


@lru_cache(256)  # it is asked about the same few names for every row
def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lstrip("\ufeff")).casefold()


def read_table(path: Path, *headers: Sequence[str]) -> Table:
    """The file must have all the columns of one of `headers`."""
    table = _from_json(path) if _holds_json(path) else _from_csv(path, _read_lines(path), headers)
    keys = [column_key(name) for name in table.columns if name.strip()]
    if repeated := [name for name in table.columns if keys.count(column_key(name)) > 1]:
        raise BadData(f"{path} has the column {repeated[0]} twice.")
    if not _has_one_of(headers, table.columns):
        if not table.columns or path.suffix.lower() in (".json", ".jsonl"):
            read_records(path)  # names what is wrong with an empty file, or with JSON that starts badly
        missing = [name for name in headers[0] if column_key(name) not in keys]
        hint = suggestion(missing[0], table.columns) or f" It has: {', '.join(table.columns):.200}."
        raise BadData(f"{path} has no column {' or '.join(missing)}.{hint}")
    if not (table.rows or table.problems):
        raise BadData(f"{path} holds no rows.")
    return table


def _holds_json(path: Path) -> bool:
    with open_text(path) as file:
        return bool(re.match(r'[\s\ufeff]*(\[\s*)?\{\s*"', file.read(4096)))


def _read_lines(path: Path) -> list[str]:
    try:
        return list(read_lines(path))
    except NotUnicode:
        lines = []
        for line in read_lines(path, "latin-1"):
            # A Western spreadsheet's accents stand alone. Runs of such bytes are another script's, or UTF-8.
            if re.search(r"[\x80-\xff]{4}|[\xc2-\xc5][\x80-\xbf]|[\x00\x81\x8d\x8f\x90\x9d]", line):
                raise
            lines.append(line.encode("latin-1").decode("cp1252"))
    notify(f"note: {path} is not UTF-8, and is read as Windows-1252.")
    return lines


def _has_one_of(headers: Sequence[Sequence[str]], cells: Sequence[str]) -> bool:
    return any(set(map(column_key, header)) <= set(map(column_key, cells)) for header in headers)


def _from_json(path: Path) -> Table:
    records = read_records(path, as_object)
    columns = {}  # each one's spelling, by `column_key`
    rows = []
    for _, record in records:
        row = {}
        for name, cell in record.items():
            key = column_key(name)
            columns[key] = name
            row[key] = "" if cell is None else str(cell)
        rows.append(row)
    return Table(list(columns.values()), [place for place, _ in records], rows, problems=[])


def _find_header(lines: list[str], headers: Sequence[Sequence[str]]) -> tuple[int, str]:
    """Returns the header's line number, from 0, and the delimiter. Spreadsheets may put titles above the header."""
    for number, line in enumerate(lines[:LINES_ABOVE_THE_HEADER]):
        unquoted = line[: 10**5].replace('"', "")
        for delimiter in DELIMITERS:
            if _has_one_of(headers, unquoted.split(delimiter)):
                return number, delimiter
    # No line has the columns. A good guess lets the error name those that the file has.
    first_lines = "".join(lines[:5])
    return 0, max(DELIMITERS, key=first_lines.count)


def _from_csv(path: Path, lines: list[str], headers: Sequence[Sequence[str]]) -> Table:
    csv.field_size_limit(MOST_TEXT_CHARACTERS)
    header_line, delimiter = _find_header(lines, headers)
    is_spaced = f"{delimiter} " in "".join(lines[header_line : header_line + 1])
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    places, rows, problems = [], [], []
    line = header_line + 1  # where the next row starts, from 1; a quoted cell can span lines
    try:
        columns = [name.strip() for name in next(reader, [])]
        keys = [column_key(name) for name in columns]
        line = header_line + reader.line_num + 1
        for cells in reader:
            place = f"{path}, line {line}"
            line = header_line + reader.line_num + 1
            if not any(cell.strip() for cell in cells) or [column_key(cell) for cell in cells[:2]] == keys[:2]:
                continue  # files joined by `cat` repeat their header
            if any(cell.strip() for cell in cells[len(keys) :]):
                problems.append(f"{place}: {len(cells)} cells under {len(keys)} columns. Put the prompt in quotes.")
                continue
            places.append(place)
            rows.append({key: cell.replace("\r\n", "\n") for key, cell in zip(keys, cells, strict=False)})
    except csv.Error as error:
        remedy = "Close each quote, and write a quote inside quotes twice."
        raise BadData(f"{path}, line {line}: bad CSV ({error}). {remedy}") from None
    return Table(columns, places, rows, problems)
