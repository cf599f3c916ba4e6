"""Finding the files that records name. Only local files are read."""

import errno
import re
import unicodedata
from pathlib import Path

from common.errors import UserError


def media_folders(records: Path, data_dir: Path | None) -> list[Path]:
    return [data_dir] if data_dir else [records.parent, Path()]


def require_local(name: str) -> None:
    if re.match(r"\s*(\w+://|data:)", name):
        raise UserError(f"{name[:80]} is a URL. Download it and give the file's path.")
    if len(name) > 4096 or re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):
        raise UserError(f"{name[:40]!r} is too long to be a file's path, or has a character that none can have.")


def find_media(name: str, folders: list[Path]) -> Path:
    """The file that a record names, under the first of `folders` that has it, or else where it should be."""
    require_local(name)
    plain = name.strip().replace("\\", "/")
    # macOS writes an accent apart from its letter, so a name and its record may differ in that.
    for spelling in dict.fromkeys([name, plain, *(unicodedata.normalize(form, plain) for form in ("NFC", "NFD"))]):
        for folder in folders:
            try:
                path = folder / (Path(spelling).expanduser() if spelling.startswith("~/") else spelling)
                if path.is_file():
                    return path
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:
                    raise UserError(f"{name[:40]}... is too long to be a file's path.") from None
    return folders[0] / name
