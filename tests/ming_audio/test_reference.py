"""The numbers that Ming's original code gives for clips and sounds, on tests/reference/ming_audio."""

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

from common.errors import MediaError
from recipes.shared.audio import read_channel
from recipes.shared.video.video_file import Video, probe
from recipes.shared.vlm.batch import pack
from recipes.shared.vlm.families.ming_sound import resample
from tests.launcher import metrics
from tests.ming import helpers as ming
from tests.ming_audio.helpers import EXPECTED, RECORDS, REFERENCE, TOLERANCE, WHOLE, encode, load, train

pytestmark = pytest.mark.every_version

TENSORS = load_file(REFERENCE / "expected.safetensors")


def assert_close(actual, name, tolerance):
    torch.testing.assert_close(actual, TENSORS[name], rtol=0, atol=TOLERANCE[f"{tolerance}_atol"])


@pytest.mark.parametrize(
    ("processes", "more"), [(1, []), (3, ["--micro-batch-size", 1, "--recompute"])], ids=["packed", "three-ranks"]
)
def test_the_first_step(hearing_model, tmp_path, processes, more):
    """On three ranks, some lack a clip, some a sound, and two have no sample at all in the second pass."""
    train(tmp_path / "run", "--original-media", *more, load=hearing_model, processes=processes)
    (row,) = metrics(tmp_path / "run")
    assert row["targets"] == WHOLE["num_supervised"]
    assert row["loss"] == approx(WHOLE["mean_loss"], rel=TOLERANCE["loss_rtol"])
    assert row["grad_norm"] == approx(WHOLE["grad_norm"], rel=TOLERANCE["grad_norm_rtol"])
    for group, norm in WHOLE["grad_norm_by_group"].items():
        assert row[f"grad_norm/{group.removeprefix('mlp.')}"] == approx(norm, rel=TOLERANCE["grad_norm_rtol"])
    before, after = ming.weights(hearing_model), ming.weights(tmp_path / "run")
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed == {key for key in before if key.startswith("model.")}  # with `audio_gate`, without any tower


def test_ids_positions_routers_and_losses(hearing_model):
    model, chat = load(hearing_model, original=True)
    for record, expected in zip(RECORDS, WHOLE["samples"], strict=True):
        sample = encode(chat, record)
        assert sample.ids == expected["input_ids"]
        assert [id_ if on else -100 for id_, on in zip(sample.ids, sample.is_target, strict=True)] == expected["labels"]
        batch = pack([sample], chat, run_tower=False)
        assert batch.position_ids.tolist() == expected["position_ids"]
        log_probs, counts = model(batch)
        assert -log_probs.sum().item() == approx(expected["loss_sum"], rel=TOLERANCE["loss_rtol"])
        tokens_by_router = counts[0].sum(1) // model.sizes.num_experts_per_tok
        assert tokens_by_router.tolist() == [expected["routers"].count(router) for router in "tia"]


def test_sounds_packed_together_are_encoded_as_if_alone(hearing_model):
    model, chat = load(hearing_model, original=True)
    values, rate = read_channel(REFERENCE / "b.wav", original=True)
    assert_close(resample(torch.from_numpy(values), rate), "b.waveform_16k", "waveform")

    plans = [chat.plan_sound(REFERENCE / case["file"]) for case in EXPECTED["audio"]]
    assert [plan.tokens for plan in plans] == [case["tokens"] for case in EXPECTED["audio"]]
    sounds = [chat.load_sound(plan) for plan in plans]
    inputs = chat.audio_inputs(sounds)
    encoded = model.audio(inputs).split(inputs["lengths"])
    vectors = model.encode_sounds(inputs).split([plan.tokens for plan in plans])
    for number, name in enumerate("ab"):
        assert_close(sounds[number].features, f"{name}.features", "features")
        assert_close(encoded[number], f"{name}.encoder_output", "encoder_output")
        assert_close(vectors[number], f"{name}.embeds", "audio_embeds")
    for case in EXPECTED["audio_token_counts"]:
        assert chat._count_tokens(case["feature_rows"]) == case["tokens"]


def test_a_clips_frames_pixels_and_vectors(hearing_model):
    (model, chat), expected = load(hearing_model), EXPECTED["video"]
    for bounds, one_chat in (("with_default_bounds", ming.load()[1]), ("with_fragment_bounds", chat)):
        plan = one_chat.plan_clip(probe(REFERENCE / "clip.mp4"), {})
        assert (plan.indices, list(plan.sizes[0])) == (expected["frame_indices"], expected["first_resize"])
        inputs, tokens = one_chat.tower_inputs([one_chat.load_clip(plan)])
        assert (inputs["grid_thw"].tolist(), tokens) == ([expected[bounds]["grid"]], expected[bounds]["tokens"])
        sums = expected[bounds]["pixel_values"]
        assert inputs["hidden_states"].double().sum().item() == approx(sums["sum"], abs=1e-4 * sums["abs_sum"])
    assert_close(inputs["hidden_states"][:32], "clip.pixel_values_first_slice", "pixel_values")
    assert_close(model.encode_images(inputs)[0], "clip.embeds", "video_embeds")


def test_frames_and_sizes_of_other_clips():
    _, chat = ming.load()
    for case in EXPECTED["video_plans"]:
        video = Video(REFERENCE, case["frames"], case["rate"], case["height"], case["width"], [], [])
        if "error" in case:
            with pytest.raises(MediaError, match="4 frames or more"):
                chat.plan_clip(video, case["options"])
            continue
        plan = chat.plan_clip(video, case["options"])
        assert (plan.indices, list(plan.sizes[0])) == (case["frame_indices"], case["first_resize"])
        assert [len(plan.indices) // 2, *(side // 14 for side in plan.sizes[1])] == case["grid"]
        assert chat.clip_text(plan).count("<imagePatch>") == case["tokens"]
