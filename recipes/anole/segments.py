"""Text and pictures in order, as users write them for the tokenize and generate tools."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.data.limits import MOST_PARTS, require_at_most
from common.errors import UserError
from recipes.anole.vocabulary import Vocabulary
from recipes.shared.media_paths import find_media

Segment = str | Path  # text, or a picture's file


def parse_segments(value: Any, what: str, media_folders: list[Path]) -> list[Segment]:
    """A string, or a list of {"type": "text" or "image", "content": the text or the path}."""
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        raise UserError(f"{what} must be text in quotes, or a list of segments.")
    require_at_most(MOST_PARTS, len(value), "segments", what)
    segments: list[Segment] = []
    for index, segment in enumerate(value):
        fields = segment if isinstance(segment, dict) else {}
        kind, content = fields.get("type"), fields.get("content")
        if kind not in ("text", "image") or not isinstance(content, str):
            raise UserError(f'{what}: segment {index} needs a "type" of "text" or "image", and a "content" in quotes.')
        segments.append(content if kind == "text" else find_media(content, media_folders))
    return segments


def segment_ids(segments: list[Segment], codes: Iterator[list[int]], vocabulary: Vocabulary) -> list[int]:
    """`codes` gives each picture's codes in turn."""
    ids = []
    for segment in segments:
        if isinstance(segment, str):
            ids += vocabulary.encode(segment)
        else:
            ids += vocabulary.image_ids(next(codes))
    return ids
