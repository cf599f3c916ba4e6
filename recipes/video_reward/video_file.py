"""Reading chosen frames of a video through PyAV, decoding no more than they need."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from common.data.limits import MOST_PIXELS
from common.errors import MediaError

MOST_FRAMES = 10**6
DRAWN_OVER_EACH_OTHER = ("gif", "apng")  # every frame needs all those before it, whatever its flags say

Shrink = Callable[[np.ndarray], np.ndarray]


class Video(NamedTuple):
    """What a file's packets tell without being decoded. Headers often lack the frame count, or have it wrong."""

    path: Path
    frames: int
    rate: float  # frames a second, on average
    height: int  # before any rotation
    width: int
    times: list[int | None]  # of each packet, in the file's order; None where it is not shown
    keyframes: list[int]  # as indices into `times`; empty if frames can only be found by counting


def probe(path: Path) -> Video:
    with _opened(path) as (container, stream):
        times: list[int | None] = []
        keyframes = []
        count = 0  # of the frames that are shown
        end = 0.0  # of the last packet of any stream, in seconds
        for packet in container.demux():
            if not packet.size:
                continue
            end_in_ticks = (packet.pts or 0) + (packet.duration or 0)
            end = max(end, float(end_in_ticks * (packet.time_base or 0)))
            if packet.stream.index != stream.index:
                continue
            number = len(times)
            if packet.is_corrupt:
                raise ValueError("it is truncated or damaged")
            if number > MOST_FRAMES:
                raise ValueError(f"it has over {MOST_FRAMES:,} frames")
            if packet.is_discard:  # a phone trims a clip by an edit list, and keeps the packets
                times.append(None)
            else:
                times.append(packet.pts)
                count += 1
            if packet.is_keyframe:
                keyframes.append(number)
        if not count or _is_truncated(path, container, stream, packets=len(times), end=end):
            raise ValueError("it is truncated")
        if not 0 < stream.height * stream.width <= MOST_PIXELS:
            raise ValueError(
                f"its frames are {stream.width} x {stream.height}, and the limit is {MOST_PIXELS:,} pixels"
            )

        kind = container.format.name
        shown = sorted({time for time in times if time is not None})
        rate = float(stream.average_rate or stream.guessed_rate or 25)
        if len(shown) == count > 1:
            # webm and GIF state a nominal rate. The last frame's duration is unknown, hence the allowance.
            measured = (count - 1) / float((shown[-1] - shown[0]) * stream.time_base)
            trusts_stated_rate = "mp4" in kind or abs(rate / measured - 1) < 0.02
            if not trusts_stated_rate:
                rate = measured
        if len(shown) != count or stream.codec_context.name in DRAWN_OVER_EACH_OTHER or "avi" in kind:
            keyframes = []  # times cannot be trusted to find a frame
        return Video(path, count, rate, stream.height, stream.width, times, keyframes)


def _is_truncated(path: Path, container: Any, stream: Any, packets: int, end: float) -> bool:
    """Whether the file holds less than its format promises. Its packets stop at `end` seconds."""
    kind = container.format.name
    stated_seconds = (container.duration or 0) / av.time_base
    if "mp4" in kind and stream.index_entries and packets < len(stream.index_entries):
        return True
    if "matroska" in kind and end < 0.9 * stated_seconds - 0.5:
        return True
    return kind == "gif" and not path.read_bytes().rstrip(b"\0\r\n ").endswith(b"\0;")  # the format's trailer


def read_frames(video: Video, indices: Sequence[int], shrink: Shrink = lambda pixels: pixels) -> np.ndarray:
    """(frames, height, width, 3), upright, in uint8 RGB. Each goes through `shrink` as soon as it is decoded."""
    wanted = sorted(set(indices))
    found = _by_time(video, wanted, shrink) if video.keyframes else {}
    if len(found) < len(wanted):
        found = _by_counting(video, wanted, shrink)
    return np.stack([found[index] for index in indices])


def _by_time(video: Video, wanted: list[int], shrink: Shrink) -> dict[int, np.ndarray]:
    """Decodes only from a keyframe to the last wanted frame after it, and skips frames that no other refers to."""
    shown = sorted((time, number) for number, time in enumerate(video.times) if time is not None)
    index_at: dict[int, int] = {}  # each wanted frame's index, by its time
    needed: set[int] = set()  # the numbers of the packets to decode
    for index in wanted:
        time, number = shown[index]
        index_at[time] = index
        # In an open group of pictures, frames that are shown before their keyframe need the one before.
        start = max((key for key in video.keyframes if key <= number and (video.times[key] or 0) <= time), default=0)
        needed.update(range(start, number + 1))

    found: dict[int, np.ndarray] = {}
    with _opened(video.path) as (container, stream):
        decoder = stream.codec_context
        for number, packet in zip(range(max(needed) + 1), _packets(container, stream), strict=False):
            if number in needed:
                decoder.skip_frame = "DEFAULT" if packet.pts in index_at or decoder.name != "h264" else "NONREF"
                frames = decoder.decode(packet)
                if number + 1 not in needed:  # drain the decoder before jumping to the next keyframe
                    frames += decoder.decode(None)
                    decoder.flush_buffers()
                for frame in frames:
                    if frame.pts in index_at:
                        found[index_at[frame.pts]] = shrink(_pixels(frame, video))
    return found


def _by_counting(video: Video, wanted: list[int], shrink: Shrink) -> dict[int, np.ndarray]:
    """Decodes every frame up to the last wanted one. If the final few are missing, the last that decodes stands in."""
    with _opened(video.path) as (container, stream):
        found = {}
        number, frame = -1, None
        for number, frame in zip(range(wanted[-1] + 1), container.decode(stream), strict=False):
            if number in wanted:
                found[number] = shrink(_pixels(frame, video))
        if frame is None or number < 0.9 * wanted[-1]:  # some codecs have a few packets that show nothing
            raise ValueError(f"it is truncated or damaged: {number + 1} of {video.frames} frames decode")
        return {index: found[index] if index in found else shrink(_pixels(frame, video)) for index in wanted}


def _pixels(frame: Any, video: Video) -> np.ndarray:
    if frame.is_corrupt:
        raise ValueError("it is truncated or damaged")
    # PyAV's own converter is shared and has threads, for which a forked worker would wait for ever.
    pixels = VideoReformatter().reformat(frame, video.width, video.height, "rgb24", threads=1).to_ndarray()
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    # (x, y) is shown at (a x + c y, b x + d y). An angle alone could not tell a mirror from a half turn.
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(a) >= abs(b):
        across, down = a, d
    else:  # a quarter turn
        pixels = pixels.swapaxes(0, 1)
        across, down = c, b
    if down < 0:
        pixels = pixels[::-1]
    if across < 0:
        pixels = pixels[:, ::-1]
    return pixels


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        # A playlist can name other sources. None is allowed.
        with (
            path.open("rb") as file,
            av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as container,
        ):
            if (stream := container.streams.best("video")) is None or stream.codec_context is None:
                raise ValueError("it has no video stream that FFmpeg knows")
            stream.codec_context.thread_count = 1  # the workers are the parallelism
            yield container, stream
    except FileNotFoundError:
        raise MediaError(f"{path} does not exist.") from None
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = "it is truncated, damaged or not a video" if isinstance(error, av.FFmpegError) else str(error)
        is_empty = path.is_file() and path.stat().st_size == 0
        raise MediaError(f"cannot read {path}: {'the file is empty' if is_empty else cause}.") from None
