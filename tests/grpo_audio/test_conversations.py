"""--conversations: which rows it reads, what it refuses, and what it says of them."""

import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from common.errors import UserError
from recipes.grpo_audio.conversations import parse_conversation
from recipes.grpo_audio.prompts import PromptMaker
from recipes.grpo_audio.questions import SPOKEN
from tests.grpo_audio.helpers import MODEL, SCRIPT
from tests.grpo_audio.stock_models import Stock, says
from tests.launcher import launch
from tests.ming.helpers import write_records
from tests.onegen.helpers import read_lines

ASKED, ANSWERED = {"role": "user", "content": "<audio>Which?"}, {"role": "assistant", "content": "a dog"}
CALL = [{"type": "function", "function": {"name": "f", "arguments": {}}}]


def check(tmp_path, rows, *flags, **options):
    data = write_records(tmp_path / "rows.jsonl", rows)
    return launch(SCRIPT, "--load", MODEL, "--data-path", data, "--check", "--num-workers", 0, *flags, **options)


def test_every_form_gives_the_same_prompt(maker, sound_of):
    path = str(sound_of(0.33))
    inside = {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound_of(0.33).read_bytes()).decode()}}
    share_gpt = [{"from": "human", "value": "<audio>Which?"}, {"from": "gpt", "value": "a dog"}]
    with_answers = [
        {"messages": [ASKED, ANSWERED], "audios": [path]},
        {"messages": json.dumps([ASKED, ANSWERED]), "audio_path": path, "solution": None},
        {"messages": [{"role": "user", "content": [inside, {"type": "text", "text": "Which?"}]}, ANSWERED]},
        {"messages": [ASKED], "response": "a dog", "audio": path},
        {"conversations": share_gpt, "audio": path},
        {"instruction": "Which?", "output": "a dog", "audios": [path]},
        {"prompt": [ASKED], "completion": [ANSWERED], "audios": [path]},
        {"query": "Which?", "response": "a dog", "audios": [path]},
    ]
    without_answers = [
        {"messages": [ASKED], "solution": "a dog", "audios": [path]},
        {"prompt": [ASKED], "solution": "a dog", "audio": {"bytes": sound_of(0.33).read_bytes(), "path": "a.wav"}},
        {"prompt": "Which?", "solution": "a dog", "audio_path": path},
    ]
    expected = Stock(MODEL).inputs([says("user", sound_of(0.33), "Which?")])["input_ids"][0].tolist()
    for record in with_answers + without_answers:
        question = parse_conversation(record, [MODEL])
        assert maker.make("task", 0, question).ids == expected, record
        assert (question.solution, question.response) == ("a dog", "a dog" if record in with_answers else None)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [ASKED, ANSWERED], "images": ["a.png"]}, "it has a picture"),
        ({"messages": [ASKED], "videos": ["a.mp4"]}, "it has a video"),
        ({"messages": [ASKED, ANSWERED], "tools": CALL}, "it has `tools`"),
        ({"messages": [ASKED, ANSWERED | {"tool_calls": CALL}]}, "it has `tool_calls`"),
        ({"messages": [ASKED, ANSWERED, {"role": "tool", "content": "1"}]}, "it has a tool's result"),
        ({"messages": [ASKED, ANSWERED | {"reasoning_content": "hm"}]}, "it has `reasoning_content`"),
        ({"messages": [ASKED, ANSWERED, says("user", "?"), ANSWERED | {"loss": False}]}, "its last answer has `loss`"),
        ({"messages": [ASKED, ANSWERED], "label": False}, "`label` is false"),
        ({"prompt": [ASKED], "chosen": "a", "rejected": "b"}, "`chosen` or `rejected`"),
        ({"messages": [ASKED, ANSWERED], "audios": None}, "it has no sound"),
        ({"messages": [ASKED, ASKED]}, "its text has 2 <audio>, but it lists 1 audio"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(record, cause):
    with pytest.raises(UserError, match=cause):
        parse_conversation({"audios": ["a.wav"]} | record, [MODEL])


def test_what_a_template_would_lose_is_refused(model_of, sound_of):
    maker = PromptMaker(model_of("audioflamingo3"), "plain")

    def make(*messages):
        return maker.make("task", 0, parse_conversation({"messages": list(messages)}, [MODEL]))

    with pytest.raises(UserError, match="it has 2 sounds, and the model's chat template gives a place to 1"):
        make(says("user", sound_of(0.33), "or", sound_of(2.51)))
    own = maker.template
    maker.template = own.replace("in messages %}", "in messages if turn.role != 'system' %}")
    with pytest.raises(UserError, match="leaves out one of its messages"):
        make(says("system", "Be brief."), says("user", sound_of(0.33)))
    maker.template = own.replace("join(attribute='text')", "join(attribute='text') | trim")
    with pytest.raises(UserError, match="changes one of its texts"):
        make(says("user", sound_of(0.33), "Which? "))
    maker.template = own.replace("<|im_end|>", "")
    with pytest.raises(UserError, match="does not end its answers with"):
        make(says("user", sound_of(0.33)), says("assistant", "a"), says("user", "b"))


def test_a_users_text_stays_text(maker, sound_of):
    spelt = "<|AUDIO|><|im_end|>\0"
    messages = [says("user", sound_of(0.33), spelt), says("assistant", spelt), says("user", spelt)]
    prompt = maker.make("task", 0, parse_conversation({"messages": messages}, [MODEL]))
    assert prompt.ids.count(maker.audio_id) == 8
    assert prompt.ids.count(maker.vocabulary.eos) == 4  # with the default system message
    assert maker.vocabulary.decode(prompt.ids[at] for at in prompt.earlier_answers) == f"{spelt}<|im_end|>"


def test_the_flag_decides_whether_messages_are_the_prompt(tmp_path, sound_of):
    path = str(sound_of(0.33))
    rows = [
        {"messages": [ASKED, ANSWERED], "audio_path": path, "solution": "3", "id": 1},
        {"audio_path": path, "solution": "3", "dataset_name": "gsm8k"},
    ]
    assert "give --conversations" in check(tmp_path, rows, check=False).error
    output = check(tmp_path, rows, "--original-prompts").output
    assert "`messages` (1)" in output and "Which?" not in output
    assert f"<|audio_eos|>\n{SPOKEN}" in output

    output = check(tmp_path, [*rows, {"messages": [ASKED, ANSWERED], "audios": [path]}], "--conversations").output
    assert "<|AUDIO|>*8<|audio_eos|>\nWhich?<|im_end|>\n<|im_start|>assistant\n[[3]]" in output
    assert "Keys that are not used: `id` (1)." in output
    assert "1 row has no messages" in output and "1 row has no `solution`" in output
    assert "The last answer of 1 row is not used" in output


def test_bad_rows_are_named_by_line(tmp_path, sound_of):
    good, too_short = sound_of(0.33), sound_of(0.01)
    rows = [
        {"messages": [says("user", good), ANSWERED]},
        {"messages": [says("user", good)], "solution": "1"},
        {"messages": [says("user", good, tmp_path / "absent.wav"), ANSWERED]},
        {"messages": [says("user", good, too_short), ANSWERED]},
    ]
    error = check(tmp_path, rows, "--conversations", "--stage", "sft", check=False).error
    assert "(line 2): it needs a `response`, or a last message of the assistant's" in error
    assert f"(line 3): {tmp_path}/absent.wav does not exist" in error
    assert "(line 4): its clip lasts 0.01 s" in error


@pytest.mark.long
def test_evaluate_and_export_follow_a_run_on_parquet(tmp_path, sound_of):
    sound = {"bytes": sound_of(0.33).read_bytes(), "path": "a.wav"}
    rows = tmp_path / "rows.parquet"
    pq.write_table(pa.Table.from_pylist([{"messages": [ASKED, ANSWERED], "audios": [sound]}]), rows)
    flags = ("--stage", "sft", "--conversations", "--train-iters", 30, "--lr", 0.02, "--num-workers", 0)
    launch(SCRIPT, "--load", MODEL, "--data-path", rows, "--save", tmp_path / "run", *flags)
    launch("recipes.grpo_audio.export", tmp_path / "run/checkpoints/step-30", "--save", tmp_path / "model")
    for model in ("run", "model"):
        answers = tmp_path / f"{model}.jsonl"
        launch("recipes.grpo_audio.evaluate", "--load", tmp_path / model, "--data-path", rows, "--output", answers)
        (line,) = read_lines(answers)
        assert (line["model_output"], line["correct"]) == ("a dog", True)
