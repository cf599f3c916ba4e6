"""Where a container says that a clip ends. In AVI, FLV, ASF and Ogg, only this tells that the last frame is held."""

from typing import Any

import av

from recipes.shared.media_paths import MediaFile, size_of
from recipes.shared.video.timing import MOST_ERROR_OF_LAST_DURATION

MOST_OVERHANG_OF_SOUND = 0.5  # in seconds: a soundtrack often outlasts the frames a little


def stated_end(path: MediaFile, container: Any, stream: Any, first_packet: float, last_frame_end: float) -> float:
    """All in seconds, on the clock of the packets. 0 if it is no later than the last frame's end, or is not known."""
    kind, length = container.format.name, (container.duration or 0) / av.time_base
    allowance = MOST_ERROR_OF_LAST_DURATION
    if kind in ("avi", "ogg"):  # each stream has a length of its own
        end = float(((stream.start_time or 0) + (stream.duration or 0)) * stream.time_base)
    elif kind in ("flv", "asf"):
        allowance = MOST_OVERHANG_OF_SOUND if len(container.streams) > 1 else allowance
        # FLV's writers count from the first packet, or from zero as ASF's do.
        counts_from_zero = kind == "asf" or abs(length - last_frame_end) <= MOST_OVERHANG_OF_SOUND
        end = length if counts_from_zero else first_packet + length
    else:
        return 0
    is_held = end > last_frame_end + allowance and size_of(path) >= _stated_size(path, container)
    return end if is_held else 0


def _stated_size(path: MediaFile, container: Any) -> float:
    """In bytes, or 0. A smaller file has lost its last frames, or was written to a pipe and states no true length."""
    with path.open("rb") as file:
        head = file.read(8)
    return int.from_bytes(head[4:], "little") if head[:4] == b"RIFF" else float(container.metadata.get("filesize", 0))
