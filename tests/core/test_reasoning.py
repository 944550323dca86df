import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracemill.core.reasoning import split_reply

words = st.text("ab \n", min_size=1).filter(str.strip)


@given(words, words, st.sampled_from([True, None]))
def test_every_shape_gives_the_same_rollout(thought, answer, thinking):
    shapes = [
        (f"<think>\n{thought}</think>{answer}", None),
        (f"{thought}\n</think>\n\n{answer}", None),
        (answer, thought),
    ]
    for content, reasoning in shapes:
        reply = split_reply(content, reasoning, thinking)
        assert reply.response == f"<think>\n{thought.strip()}\n</think>\n\n{answer.strip()}"
        assert (reply.reasoning, reply.answer, reply.closed) == (thought.strip(), answer.strip(), True)


@pytest.mark.parametrize(
    ("content", "reasoning", "thinking", "answer", "closed"),
    [
        pytest.param(r"So \boxed{4}", None, True, "", False, id="unfinished, without a tag"),
        pytest.param(r"<think>So \boxed{4}", None, None, "", False, id="unfinished, inline"),
        pytest.param("", r"So \boxed{4}", True, "", False, id="unfinished, in a field"),
        pytest.param("a</think>b", None, False, "a</think>b", True, id="never split with thinking off"),
        pytest.param("", "Paris", False, "", True, id="a mismatched parser"),
        pytest.param("Use <think>x</think>.", None, None, "Use <think>x</think>.", True, id="about tags"),
        pytest.param("<think>\n\n</think>\n\nHi", None, None, "Hi", True, id="empty thinking"),
    ],
)
def test_what_counts_as_the_answer(content, reasoning, thinking, answer, closed):
    reply = split_reply(content, reasoning, thinking)
    assert (reply.answer, reply.closed) == (answer, closed)
