"""Opening a video or sound file with PyAV."""

from typing import IO, Any

import av

# Before version 19, a title that is not UTF-8 is an error unless PyAV is told otherwise. Python 3.11 has no later one.
_ANY_METADATA: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}


def open_container(file: IO[bytes], **options: str) -> Any:
    """`options` are FFmpeg's. A playlist can name other sources, and none of those is allowed."""
    return av.open(file, "r", options={"protocol_whitelist": "none", **options}, **_ANY_METADATA)
