"""No text makes a rule slower than linear. At these lengths, a rule that was would need minutes or days."""

import signal

import pytest

from recipes.grpo_audio import rewards as audio
from recipes.grpo_audio.judging import summarise
from recipes.grpo_audio.questions import Question
from recipes.shared.rewards import built_in
from recipes.shared.rewards.written_numbers import find_number

TEXTS = {
    "spaces in a fraction": r"\frac{" + " " * 50_000 + "x",
    "spaces under a fraction": r"\frac{1}{" + "\n" * 50_000 + "x",
    "open answers": "<answer>" * 50_000,
    "accents": "\u0301\u0316" * 100_000,
    "open boxes": r"\boxed{(1, " * 5_000,
    "a long power": "1." + "3" * 100_000 + "^1.5",
    "refusals": "I'm sorry, but I cannot " * 3_000,
}


@pytest.fixture(autouse=True)
def give_up_on_a_runaway():
    earlier = signal.signal(signal.SIGPROF, lambda *_: pytest.fail("a rule is slower than linear"))
    signal.setitimer(signal.ITIMER_PROF, 20)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, earlier)


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_every_rule_ends(text):
    for rule in (*built_in.COMPARING_WITH_THE_SOLUTION.values(), built_in.tagged_format):
        assert rule(text, {"solution": ["B", [0, 0, 9, 97]]}) in (0, None)
    assert built_in.number(text, {"solution": 97}) == 0
    assert "iou" not in built_in.rules_that_apply(text)  # what --check asks of each solution
    for kind in ("gsm8k", "text", "safety"):
        question = Question(kind, "", "97", None, b"", {})
        assert audio.accuracy(text, question) == audio.cot_format(text, question) == 0
        assert not summarise([(question, text)]).get("accuracy")


def test_spaces_in_a_fraction_do_not_change_it():
    assert find_number(r"\frac{" + " " * 3000 + "1 } { 4 }").value == 0.25
