"""Reading the user's JSON and JSON Lines files, as people really save them."""

import codecs
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
GAP = re.compile(r"[\s\ufeff]*")  # files joined by `cat` keep their byte-order marks


class Record(NamedTuple):
    place: str  # for messages: "data.json, record 3 (line 41)"
    value: Any


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}.") from None
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    """A settings file: one JSON object."""
    text = read_text(path)
    value, end = _decode(path, text, _skip_gap(text, 0))
    if not isinstance(value, dict) or _skip_gap(text, end) < len(text):
        raise UserError(f"{path} must hold one JSON object.")
    return value


def read_records(path: Path) -> list[Record]:
    """The records of a JSON list or of JSON Lines. The content tells which, not the file's name."""
    text = read_text(path)
    records: list[Record] = []
    line, counted_to = 1, 0
    in_list = False
    position = _skip_gap(text, 0)
    while position < len(text):
        if text[position] == ("]" if in_list else "["):
            in_list = not in_list
            position = _skip_gap(text, position + 1)
            continue
        line, counted_to = line + text.count("\n", counted_to, position), position
        value, position = _decode(path, text, position)
        records.append(Record(f"{path}, record {len(records)} (line {line})", value))
        position = _skip_gap(text, position)
        if text.startswith(",", position):
            position = _skip_gap(text, position + 1)
    if in_list:
        raise UserError(f"{path}: the list has no closing bracket. Was the file cut short?")
    if not records:
        raise UserError(f"{path} holds no records.")
    return records


def _skip_gap(text: str, position: int) -> int:
    gap = GAP.match(text, position)
    assert gap is not None
    return gap.end()


def _decode(path: Path, text: str, position: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, position)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}, column {error.colno}: bad JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        line = text.count("\n", 0, position) + 1
        raise UserError(f"{path}, line {line}: the record is nested too deeply or holds a huge number.") from None
