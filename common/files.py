"""Writing files so that an interruption leaves the old content or the new, never a part."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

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
