"""Nothing in a record can give the terminal a command."""

import pytest

from tests.launcher import launch
from tests.ming.helpers import MODEL, record, train, write_records

RAW, SHOWN = "\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e", r"\x1b[2J\x1b]0;title\x07\x9b31m\r\u202e"


def assert_shown(output, times):
    assert output.count(SHOWN) >= times and not set(output) & set("\x1b\x07\x9b\u202e")


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.ci)])
def test_in_the_output_of_check(tmp_path, processes):
    data = write_records(tmp_path / "data.jsonl", [record(f"é{RAW}?", f"{RAW}.") | {RAW: 1}])
    output = train(tmp_path / "run", "--check", data=data, processes=processes).output
    assert_shown(output, times=3)
    assert "é" in output


def test_in_an_error_of_a_script_and_of_a_tool(tmp_path):
    data = write_records(tmp_path / "data.jsonl", [record("<image>", "A", images=[f"{RAW}.png"])])
    assert_shown(train(tmp_path / "run", "--check", data=data, check=False).error, times=1)
    flags = ("--load", MODEL, "--data-path", data, "--output", tmp_path / "answers.jsonl")
    assert_shown(launch("recipes.ming.ask", *flags, check=False).output, times=1)
    assert_shown(launch("recipes.ming.export", RAW, "--save", tmp_path / "model", check=False).output, times=1)
