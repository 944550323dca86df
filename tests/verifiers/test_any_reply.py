"""Whatever a teacher says, a verifier gives a verdict."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tracemill.verifiers import Choice, Exact, Math

CASES = [
    (Math(gold="answer"), {"answer": "987654"}),
    (Math(gold="answer"), {"answer": "Z"}),
    (
        Choice(gold="answer", choices="choices"),
        {"answer": "Kyiv", "choices": [*"abcdefghijklmnopqrs", "Kyiv"]},
    ),
    (Exact(gold="answer"), {"answer": "Kyiv"}),
]
PIECES = [
    *("\\boxed{", "\\text{", "\\frac", "{", "}", "$", "$$", "\\[", "(", ")", "**", "\\", "\n", " "),
    *("<answer>", "</answer>", "Answer: ", "the answer is ", "A", " or ", ".", ",", "%"),
    *("1", "0", "/", "e", "=", "²", "٣", "ක"),
]  # fmt: skip


@settings(max_examples=150)
@given(st.lists(st.sampled_from(PIECES) | st.characters(), max_size=12).map("".join))
def test_noise_is_never_correct(reply):
    for verifier, row in CASES:
        assert verifier.verify(reply, row) in ("wrong", "no-answer", "timed-out")


@pytest.mark.parametrize("piece", [*PIECES, "\\boxed{1}", "1 word", "1 ක", "\\boxed{1}, "])
def test_a_long_loop_gets_a_verdict(piece):
    """A scan that is not linear would outlast the suite's time limit."""
    for verifier, row in CASES:
        for reply in (piece * 30_000, f"\\boxed{{1{piece * (900 // len(piece))}?}}"):
            assert verifier.verify(reply, row) in ("wrong", "no-answer", "timed-out")
