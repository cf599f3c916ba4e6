"""Inputs that would give a wrong result without a word: stray media, too many tokens, and damaged weights."""

import json
import math
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer
from transformers import AutoProcessor

from common.errors import UserError
from recipes.shared.context_length import context_length
from recipes.shared.stray_media import refuse_stray_media
from tests.dpo import helpers as dpo
from tests.grpo import helpers as grpo
from tests.launcher import launch, metrics
from tests.ming.helpers import MODEL, REFERENCE, edited_model, record, train, write_records
from tests.ming.test_answers import ask, lines_of

A, B = "images/a.png", "images/b.png"
STRAY = {"query": "What is this?", "response": "A cat.", "rejected_response": "A dog.", "image_path": A}


@pytest.mark.parametrize("script", [train, dpo.train, grpo.train], ids=["sft", "dpo", "grpo"])
def test_a_picture_under_an_unknown_key_is_refused_with_its_remedies(tmp_path, script):
    data = write_records(tmp_path / "data.jsonl", [STRAY])

    def check(*more):
        return script(tmp_path / "run", "--check", *more, load=MODEL, data=data, check=False)

    error = check().error
    assert "--columns images=image_path" in error and "--columns meta_image_path=image_path" in error
    assert "1 image" in check("--columns", "images=image_path").output
    if script is train:
        assert "0 images" in check("--columns", "meta_image_path=image_path").output
        assert "0 images" in check("--original-media").output


def test_a_files_name_is_text_to_a_text_model_and_to_a_reward(stock_model, tmp_path):
    data = write_records(tmp_path / "data.jsonl", [{"query": "Plot it.", "response": "Done.", "output_file": "a.png"}])
    train(tmp_path / "run", "--check", load=stock_model("llama"), data=data)
    grpo.train(tmp_path / "run", "--check", load=MODEL, data=data)
    assert "`output_file` holds media" in train(tmp_path / "run", "--check", data=data, check=False).error


def test_ask_refuses_it_too(tmp_path):
    data = write_records(tmp_path / "data.jsonl", [STRAY])
    assert "--columns images=image_path" in ask(tmp_path / "answers.jsonl", [data], check=False).error


@pytest.mark.parametrize(
    ("key", "value", "shown", "remedy"),
    [
        ("file_name", "missing.JPG", [], "images=file_name"),
        ("photos", ["my cat.jpeg"], [], "images=photos"),
        ("pics", json.dumps([A]), [], "images=pics"),
        ("img", {"bytes": b"abc", "path": None}, [], "images=img"),
        ("url", "https://example.org/a.png?size=2", [], "images=url"),
        ("data", "iVBORw0KGgoAAAANSUhEUg", [], "images=data"),
        ("image_url", "https://example.org/photo-15148?w=500", [], "images=image_url"),
        ("image_path", "coco/000000391895", [], "images=image_path"),
        ("image_ratio", "4/3", [], None),
        ("clip_path", "a.mp4", [], "videos=clip_path"),
        ("wav", "a.flac", [], "audios=wav"),
        ("image_2", B, [A], "Add them to `images`"),
        ("messages.images", [A], [], "the record's `images`"),
        ("image_path", A, [A], None),
        ("coco_url", "http://example.org/1.jpg", [A], None),
        ("note", "It was saved as cat.png", [], None),
        ("topic", "images", [], None),
        ("id", "17.jpg", [], None),
        ("metadata", {"file": A}, [], None),
    ],
)
def test_what_counts_as_stray(key, value, shown, remedy):
    one = {"messages": [{"images": value}]} if key == "messages.images" else {key: value}
    arguments = (one, [key], [REFERENCE / name for name in shown], [REFERENCE])
    if remedy is None:
        refuse_stray_media(*arguments)
    else:
        with pytest.raises(UserError, match=remedy):
            refuse_stray_media(*arguments)


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short") / "model"
    return edited_model(folder, edit_config=lambda config: config["llm_config"].update(max_position_embeddings=64))


def test_ask_refuses_a_question_past_the_models_positions_and_cuts_an_answer_there(short_model, tmp_path):
    questions = [{"prompt": "a"}, {"prompt": "x y " * 247_500}]
    data, output = write_records(tmp_path / "data.jsonl", questions), tmp_path / "answers.jsonl"
    error = ask(output, [data], load=short_model, check=False).error
    assert "line 2" in error and "the model has 64 positions" in error and not output.exists()
    one = launch("recipes.ming.ask", "--load", short_model, "--question", "x y " * 64, check=False)
    assert "the model has 64 positions" in one.error

    write_records(data, questions[:1])
    ask(output, [data], "--max-new-tokens", 500, load=short_model)
    prompt = "<role>HUMAN</role>a<role>ASSISTANT</role>"
    tokens = len(Tokenizer.from_file(str(MODEL / "tokenizer.json")).encode(prompt, add_special_tokens=False))
    ask(tmp_path / "expected.jsonl", [data], "--max-new-tokens", 64 - tokens)
    assert lines_of(output) == lines_of(tmp_path / "expected.jsonl") and lines_of(output)[0]["is_cut"]


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.ci)])
def test_training_keeps_within_the_models_positions(short_model, tmp_path, processes):
    data = write_records(tmp_path / "data.jsonl", [record("a", "x y " * 100)])
    options = {"load": short_model, "data": data, "processes": processes}
    error = train(tmp_path / "refused", "--seq-length", 65, **options, check=False).error
    assert "--seq-length is 65 tokens, but the model has 64 positions" in error
    for steps in (1, 2):
        train(tmp_path / "run", "--train-iters", steps, "--global-batch-size", 1, **options)
    assert [row["targets"] < 64 for row in metrics(tmp_path / "run")] == [True, True]


def test_the_default_length_has_room_for_internvls_largest_picture(stock_model, tmp_path):
    def lengthen(config):
        config["text_config"]["max_position_embeddings"] = 8192

    model = edited_model(tmp_path / "model", edit_config=lengthen, source=stock_model("internvl"))
    processor = AutoProcessor.from_pretrained(model)
    tokens = (processor.image_processor.max_patches + 1) * processor.image_seq_length
    assert f"--seq-length is {2048 + tokens:,} for" in train(tmp_path / "run", "--check", load=model).output


def _without_the_check():
    import recipes.shared.vlm.starting_model

    recipes.shared.vlm.starting_model.fit_length_flag = lambda *args, **kwargs: None


def test_a_run_that_began_past_them_goes_on_as_it_began(short_model, tmp_path):
    data = write_records(tmp_path / "data.jsonl", [record("a", "x y " * 100)])
    flags, options = ("--train-iters", 2, "--global-batch-size", 1), {"load": short_model, "data": data}
    train(tmp_path / "run", *flags, "--stop-after", 1, **options, probe=_without_the_check)
    train(tmp_path / "run", *flags, **options)
    first, second = metrics(tmp_path / "run")
    assert first["targets"] == second["targets"] > 64


def test_yarn_lengthens_the_context():
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
    for stated in (100, 400):
        assert context_length(SimpleNamespace(max_position_embeddings=stated, rope_parameters=yarn)) == 400


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [("model.lm_head.weight", math.nan, "lm_head.weight"), ("model.model.norm.weight", 3e38, "NaN or infinite")],
)
def test_ask_refuses_a_damaged_model(tmp_path, key, value, message):
    model = edited_model(tmp_path / "model", lambda tensors: tensors[key].view(-1)[5:40].fill_(value))
    assert message in launch("recipes.ming.ask", "--load", model, "--question", "a", check=False).error
