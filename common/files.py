"""Our own files: writing them so that an interruption leaves the old content or the new, and telling them apart."""

import hashlib
import io
import json
import os
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jsonlines

from common.errors import UserError


def make_folder(folder: Path, flag: str = "--save") -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"cannot make {folder}: {error.strerror}. Choose another {flag}.") from None


def flush_to_disk(path: Path) -> None:
    """For a file, its content; for a folder, its list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")  # two writers must not share it
    partial.write_bytes(content)
    flush_to_disk(partial)
    partial.replace(path)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, default=str) + "\n")


def as_json_lines(records: Iterable[Any], convert: Callable[[Any], Any] | None = None) -> bytes:
    """In ASCII, so that a Unicode line separator splits no line for any reader. `convert` takes what JSON cannot."""
    buffer = io.BytesIO()
    with jsonlines.Writer(buffer, dumps=json.JSONEncoder(default=convert).encode) as writer:
        writer.write_all(records)
    return buffer.getvalue()


def write_json_lines(path: Path, records: Iterable[Any]) -> None:
    write_bytes(path, as_json_lines(records))


def append_json_lines(path: Path, records: Iterable[Any]) -> None:
    with path.open("ab") as file:
        file.write(as_json_lines(records))


def file_fingerprint(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_stamp(path: Path | str) -> tuple[Any, ...]:
    """Changes when the file does, and needs no reading."""
    try:
        status = os.stat(path)  # noqa: PTH116  # making a Path takes longer than the call
    except OSError:
        return (str(path),)
    return str(path), status.st_size, status.st_mtime_ns, status.st_mode


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]
