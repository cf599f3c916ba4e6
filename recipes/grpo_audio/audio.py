"""Reading a clip in any format that FFmpeg knows: its first channel, at 16 kHz."""

import io
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from common.errors import MediaError

RATE, RATES = 16000, range(1000, 10**6 + 1)
LONGEST_DECODED_SECONDS = 60  # well past what the model takes; the rest is not read


class Samples(NamedTuple):
    values: Any  # as a data set stores them: (samples,), or (channels, samples)
    rate: int


Audio = Path | bytes | Samples


def stated_length(audio: Audio) -> int | None:
    """In samples at 16 kHz, by the file's header, which for compressed formats may be a little off."""
    if isinstance(audio, Samples):
        return None
    with _opened(audio, header_only=True) as (_, stream, _):
        return math.ceil(stream.duration * stream.time_base * RATE) if stream.duration else None


def read_audio(audio: Audio) -> np.ndarray:
    """(samples,), in float32."""
    if isinstance(audio, Samples):
        try:
            values, rate = np.atleast_2d(np.asarray(audio.values, np.float32)), audio.rate
        except (TypeError, ValueError):
            raise MediaError("its `array` is not a list of numbers.") from None
        if np.abs(values).max(initial=0) > 100:
            raise MediaError("its `array` holds whole-number PCM. Scale it to floats from -1 to 1.")
        values = values[0] if len(values) <= values.shape[1] else values[:, 0]
    else:
        values, rate = _decode(audio)
    if not np.isfinite(values).all():
        raise MediaError(f"{_name(audio)} holds samples that are not finite.")
    if rate == RATE or not len(values):
        return values
    frame = av.AudioFrame.from_ndarray(np.pad(values, (0, rate // 100))[None], format="fltp", layout="mono")
    frame.sample_rate, resampler = rate, av.AudioResampler("fltp", "mono", RATE)
    frames = [*resampler.resample(frame), *resampler.resample(None)]
    return np.concatenate([one.to_ndarray()[0] for one in frames])[: math.ceil(len(values) * RATE / rate)]


def _decode(audio: Path | bytes) -> tuple[np.ndarray, int]:
    with _opened(audio) as (container, stream, is_cut):
        if is_cut:
            raise ValueError("it is truncated")
        if stream.rate not in RATES:
            raise ValueError(f"its rate is {stream.rate:,} Hz, and the limits are {RATES[0]:,} to {RATES[-1]:,}")
        to_floats, pieces, count = av.AudioResampler("fltp"), [np.zeros(0, np.float32)], 0
        for frame in (one for decoded in _frames(container, stream) for one in to_floats.resample(decoded)):
            pieces.append(frame.to_ndarray()[0])
            if (count := count + frame.samples) > LONGEST_DECODED_SECONDS * stream.rate:
                break
        seconds = min(float((stream.duration or 0) * stream.time_base), LONGEST_DECODED_SECONDS)
        if container.format.name == "flac" and count < 0.99 * seconds * stream.rate:
            raise ValueError("it is truncated")
        return np.concatenate(pieces), stream.rate


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """In an mp3, a tag or the seam of two joined files looks like a bad packet."""
    allowed = 3 * (container.format.name == "mp3")
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (allowed := allowed - 1) < 0:
                raise


@contextmanager
def _opened(audio: Path | bytes, header_only: bool = False) -> Iterator[tuple[Any, Any, bool]]:
    """Also whether the file ends before its header says, which FFmpeg passes over in silence."""
    size = None
    try:
        with audio.open("rb") if isinstance(audio, Path) else io.BytesIO(audio) as file:
            header, size = file.read(4096), file.seek(0, io.SEEK_END)
            file.seek(0)
            options = {"protocol_whitelist": "none"}  # a playlist can name other sources
            if header_only and header.startswith(b"RIFF"):  # FFmpeg would search the samples for a hidden codec
                options["probesize"] = "32"
            with av.open(file, "r", options=options, metadata_errors="ignore") as container:
                if not container.streams.audio or container.streams.audio[0].codec_context is None:
                    raise ValueError("it has no sound that FFmpeg knows")
                yield container, container.streams.audio[0], size < _stated_size(header)
    except FileNotFoundError:
        raise MediaError(f"{_name(audio)} does not exist.") from None
    except (av.FFmpegError, OSError, ValueError) as error:
        cause = "it is truncated, damaged or not audio" if isinstance(error, av.FFmpegError) else str(error)
        raise MediaError(f"cannot read {_name(audio)}: {'the file is empty' if size == 0 else cause}.") from None


def _stated_size(header: bytes) -> int:
    """Of a wav file, or an mp3 with a Xing header; else 0."""
    if header.startswith(b"RIFF"):
        stated = int.from_bytes(header[4:8], "little")
        return stated if stated < 2**31 - 2**16 else 0  # a file written to a pipe states a huge size
    xing = re.search(rb"(?:Xing|Info)\0\0\0[\x03\x07\x0f].{4}(.{4})", header, re.DOTALL)
    return int(0.99 * int.from_bytes(xing[1], "big")) if xing else 0  # tags may have been removed since


def _name(audio: Audio) -> str:
    return str(audio) if isinstance(audio, Path) else "its audio"
