"""The channels are mixed. Under --original-media the first is heard, unless it is 40 dB or more below another."""

import wave

import numpy as np
import pytest

from common.errors import MediaError
from recipes.shared.audio import RATE, Samples, read_audio
from tests.launcher import ROOT

pytestmark = pytest.mark.every_version


def write_channels(path, pcm, rate=RATE):
    """`pcm` is (samples, channels)."""
    with wave.open(str(path), "wb") as file:
        file.setparams((pcm.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(pcm.astype("<i2").tobytes())
    return path


def test_a_voice_on_the_right_is_heard(tmp_path):
    path = ROOT / "tests/failing_inputs/right-channel.wav"
    with wave.open(str(path)) as file:
        pcm = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, 2)
        swapped = write_channels(tmp_path / "swapped.wav", pcm[:, ::-1], file.getframerate())
    assert np.array_equal(read_audio(path), read_audio(swapped)) and read_audio(path).max() > 0.2


@pytest.mark.parametrize("channels", [2, 3, 6, 8, 9, 16, 64])
@pytest.mark.parametrize(("first_peak", "offset", "is_dead"), [(210, 0, False), (190, 0, True), (0, 900, True)])
def test_any_number_of_channels_in_files_and_arrays(tmp_path, channels, first_peak, offset, is_dead):
    peaks = np.full(channels, 5000)
    peaks[0], peaks[-1] = first_peak, 20000  # 40 dB below the loudest is a peak of 200
    pcm = np.round(peaks * np.sin(np.arange(4000)[:, None] * np.linspace(0.1, 1, channels)))
    pcm[:, 0] += offset
    path, floats = write_channels(tmp_path / "a.wav", pcm), pcm / 32768
    for audio in (path, path.read_bytes(), Samples(floats, RATE), Samples(floats.T, RATE)):
        assert np.array_equal(read_audio(audio, original=True), floats[:, -1 if is_dead else 0])
        np.testing.assert_allclose(read_audio(audio), floats[:, int(is_dead) :].mean(1), atol=1e-6)


def test_two_speakers_are_both_heard_and_an_inverted_side_cancels_nothing(tmp_path):
    voice = np.round(9000 * np.sin(np.arange(8000) / 5))
    turns = np.stack([voice * (np.arange(8000) < 4000), voice * (np.arange(8000) >= 4000)], axis=1)
    assert np.array_equal(read_audio(write_channels(tmp_path / "a.wav", turns)), voice / 32768 / 2)
    assert np.array_equal(read_audio(Samples([voice / 32768, -voice / 32768], RATE)), voice / 32768)


def test_silent_empty_and_broken_channels():
    assert not read_audio(Samples(np.zeros((2, 9)), RATE)).any()
    assert len(read_audio(Samples([], RATE))) == 0
    assert read_audio(Samples([[0, 0.5, 0], [0, np.nan, 0]], RATE), original=True).tolist() == [0, 0.5, 0]
    with pytest.raises(MediaError, match="not finite"):
        read_audio(Samples([[0, np.nan, 0], [0, 0.5, 0]], RATE))
