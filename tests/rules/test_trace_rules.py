import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.traces import prompt, trace
from tracemill.rules import RULES


def rule(kind, **fields):
    return RULES[kind].model_validate(fields)


CASES = {
    "stopped with an answer": ("finished", {}, trace("Paris"), True),
    "ran to the cap": ("finished", {}, trace("Paris", finish="length"), False),
    "the server saw a loop": ("finished", {}, trace("Paris", finish="repetition"), False),
    "cut": ("finished", {}, trace("Paris", finish="cut"), False),
    "stopped with nothing": ("finished", {}, trace(" \n"), False),
    "stopped while thinking": ("finished", {}, trace(r"<think>It is \boxed{7}"), False),
    "closed": ("reasoning_closed", {}, trace("<think>Hm</think>7"), True),
    "closed without an opening tag": ("reasoning_closed", {}, trace("Hm</think>7"), True),
    "the server took the tag": ("reasoning_closed", {}, trace("7", reasoning="Hm"), True),
    "never closed": ("reasoning_closed", {}, trace(r"<think>It is \boxed{7}"), False),
    "only reasoning came": ("reasoning_closed", {}, trace("", reasoning="Hm"), False),
    "correct": ("correct", {}, trace(outcome="correct"), True),
    "wrong": ("correct", {}, trace(outcome="wrong"), False),
    "no answer": ("correct", {}, trace(outcome="no-answer"), False),
    "timed out": ("correct", {}, trace(outcome="timed-out"), False),
    "just enough": ("agreement", {"minCorrect": 6}, trace(outcome="wrong", correct_rollouts=6), True),
    "too few": ("agreement", {"minCorrect": 6}, trace(outcome="correct", correct_rollouts=5), False),
    "just hard enough": ("agreement", {"maxCorrect": 7}, trace(correct_rollouts=7), True),
    "too easy": ("agreement", {"maxCorrect": 0}, trace(correct_rollouts=1), False),
    "fits": ("matches_schema", {}, trace(fits_schema=True), True),
    "does not fit": ("matches_schema", {}, trace(fits_schema=False), False),
    "tokens on the bound": ("tokens", {"max": 7}, trace(tokens=(5, 7)), True),
    "tokens over it": ("tokens", {"max": 6}, trace(tokens=(5, 7)), False),
}


@pytest.mark.parametrize(("kind", "fields", "drawn", "passes"), CASES.values(), ids=CASES)
def test_judges_a_rollout(kind, fields, drawn, passes):
    made = rule(kind, **fields)
    assert made.passes(made.score(drawn, ["response"])) == passes


@pytest.mark.parametrize(
    ("parts", "total"), [(["prompt"], 5), (["response"], 7), (["prompt", "response"], 12)]
)
def test_tokens_are_summed_over_the_parts(parts, total):
    assert rule("tokens", max=1).score(trace(tokens=(5, 7)), parts) == total


@pytest.mark.parametrize(
    ("parts", "before", "after"),
    [
        (["response"], None, 6),
        (["reasoning"], None, 3),
        (["reasoning", "answer"], None, 1),
        (["prompt", "reasoning"], 2, 3),
        (["prompt", "columns.options"], 4, None),
        (["columns.absent"], 0, None),
    ],
)
def test_a_text_rule_scores_the_worst_of_its_parts_and_the_prompts_before_drawing(parts, before, after):
    made = rule("words", min=2, max=3)
    asked = prompt("Which city?", system="Not a user turn.", options=["New York", "Rome", 1])
    scorer = made.prompt_scorer(parts, None)
    assert (scorer and scorer(asked)) == before
    assert made.score(trace("<think>a b c</think>Rome"), parts) == after


@given(st.lists(st.sampled_from(["correct", "wrong", "no-answer", "timed-out"]), max_size=8), st.data())
def test_agreement_gives_the_fewest_draws_that_make_passing_impossible(outcomes, data):
    least = data.draw(st.integers(0, 8))
    made = rule("agreement", minCorrect=least, maxCorrect=data.draw(st.none() | st.integers(least, 8)))

    def is_hopeless(drawn):
        undecided = 8 - len(drawn) + drawn.count("timed-out")  # a check that timed out may yet be correct
        return not any(made.passes(drawn.count("correct") + more) for more in range(undecided + 1))

    left = 8 - len(outcomes)
    runs = [
        count
        for count in range(left + 1)
        for way in ("correct", "wrong")
        if is_hopeless(outcomes + [way] * count)
    ]
    assert min(made.draws_to_reject(outcomes, 8), left + 1) == min(runs, default=left + 1)


@pytest.mark.parametrize(
    ("kind", "fields", "parts", "text"),
    [
        (
            "tokens",
            {"max": 1048576},
            ["prompt", "response"],
            "over 1,048,576 tokens in the prompt and response",
        ),
        ("words", {"min": 2, "max": 9}, ["answer"], "under 2 or over 9 words in the answer"),
        ("script", {"name": "cjk", "maxShare": 0.07}, ["columns.q"], "over 7% cjk characters in column q"),
        ("agreement", {"minCorrect": 6}, ["response"], "the prompt had under 6 correct rollouts"),
    ],
)
def test_the_cards_line_states_the_bounds(kind, fields, parts, text):
    assert rule(kind, **fields).describe(parts) == text
