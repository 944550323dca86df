import pytest

from tracemill.core.errors import RowError
from tracemill.verifiers import Exact

EXACT = Exact(gold="answer")


@pytest.mark.parametrize(
    ("gold", "reply", "expected"),
    [
        ("Paris", "paris.", "correct"),
        ("New York", "It lies on the Hudson.\nAnswer: **new  york**", "correct"),
        ("Paris", r"\boxed{\text{Paris}}", "correct"),
        ("Paris", "<answer>(Paris)</answer>", "correct"),
        ("St. Louis", "The answer is St. Louis.", "correct"),
        ("Paris", "The answer is Paris. It lies on the Seine.", "correct"),
        (["NYC", "New York"], "Answer: New York", "correct"),
        (27.0, "27", "correct"),
        (True, "Answer: true", "correct"),
        ("café", "cafe\u0301", "correct"),
        ("ශ්‍රී", "පිළිතුර: ශ්‍රී", "correct"),
        ("ශ්‍රී", "පිළිතුර: ශ්රී", "wrong"),
        ("Paris", "Answer: Paris or Rome", "wrong"),
        ("Paris", "The answer is not Paris.", "wrong"),
        ("Paris", "Answer: Paris\nNo. Answer: Rome", "wrong"),
        ("5", "-5", "wrong"),
        ("5", ".5", "wrong"),
        ("5", "5!", "wrong"),
        ("C", "C++", "wrong"),
        ("p", "~p", "wrong"),
        ("[0, 1]", "(0, 1)", "wrong"),
        ("Paris", " ", "no-answer"),
    ],
)
def test_compares_the_final_answer(gold, reply, expected):
    assert EXACT.verify(reply, {"answer": gold}) == expected


@pytest.mark.parametrize("gold", [None, "", [], ["Paris", None], "x" * 2000])
def test_an_unreadable_gold_is_reported(gold):
    with pytest.raises(RowError, match="the column answer"):
        EXACT.check_gold({"answer": gold})
