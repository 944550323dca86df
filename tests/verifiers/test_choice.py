import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracemill.core.errors import RowError
from tracemill.verifiers import Choice

CITIES = ["Rome", "Bern", "Oslo", "Riga", "Kyiv"]
SINHALA = ["කොළඹ", "මහනුවර", "ගාල්ල", "ශ්‍රී ජයවර්ධනපුර"]


def verifier(**fields):
    return Choice.model_validate({"gold": "answer", "choices": "choices", **fields})


def picked(reply, choices=CITIES, **fields):
    """The letters of the keys for which the reply is correct."""
    rows = {key: {"answer": key, "choices": choices} for key in "ABCDE"[: len(choices)]}
    outcomes = {key: verifier(**fields).verify(reply, row) for key, row in rows.items()}
    accepted = "".join(key for key, outcome in outcomes.items() if outcome == "correct")
    assert set(outcomes.values()) - {"correct"} == ({"wrong"} if accepted else {"no-answer"})
    return accepted


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        (r"With \boxed{Q = \Delta E} we are done. Answer: D", "D"),
        (r"Answer: D, from \boxed{Q = \Delta E}", "D"),
        (r"\boxed{\text{E}}", "E"),
        (r"\boxed{\mathbf{(B)}}", "B"),
        ("The answer is (C) Oslo.", "C"),
        ("Answer: C. Oslo", "C"),
        ("**Answer:** c", "C"),
        ("Final answer:\n\n**B**", "B"),
        ("<answer>B</answer>", "B"),
        ('{"answer": "B", "why": "A is in Italy"}', "B"),
        ("B", "B"),
        ("B) Bern", "B"),
        ("B. Bern\n\nIt has been the capital since 1848.", "B"),
        ("**B**\n\nOption A is in Italy.", "B"),
        ("A tempting option is (A), but the answer is **C**.", "C"),
        (r"\boxed{A} was a slip. It is \boxed{B}.", "B"),
        ("The answer is (A). No, that misreads the question. The answer is (B).", "B"),
        ("The closest option is Rome. The best answer based on the map would be (B).", "B"),
        ("The answer is C, not A.", "C"),
        ("The answer is (C). The answer is not (A).", "C"),
        ("Therefore, (D) is the correct answer.", "D"),
        ("So option D is correct.", "D"),
        ("The answer is Oslo.", "C"),
        ("The answer is the city of Oslo, in Norway.", "C"),
        ("oslo", "C"),
        ("Answer: 3", "C"),
        ("答案是B。", "B"),
        ("The answer is A or B.", ""),
        ("The answer is (A) Rome or (B) Bern.", ""),
        ("The answer is (A), (B).", ""),
        ("The answer is either A or B.", ""),
        ("The answer is Rome or Bern.", ""),
        ("The answer is A or Bern.", ""),
        (r"\boxed{A} or \boxed{B}", ""),
        ("The answer is not A.", ""),
        ("The answer is anything but Oslo.", ""),
        ("The answer is (A). Wait, the answer is not (A).", ""),
        ("The answer is (A). On reflection, the answer is none of these.", ""),
        ("The closest option is (A). The true answer is Paris, which is not among the options.", ""),
        ("A city is a large town.", ""),
        ("The answer is a city in the north.", ""),
        ("I cannot tell.", ""),
        ("Option (A) is incorrect.", ""),
        ("Let us now look at option (B) and", ""),
        ("A. Rome\nB. Bern\nC. Oslo", ""),
        ("The answer is (F).", ""),
        ("", ""),
    ],
)
def test_reads_the_option_that_a_reply_picks(reply, letter):
    assert picked(reply) == letter


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        ("Answer: 2", "B"),
        ("The answer is (2) මහනුවර.", "B"),
        ("පිළිතුර: 3", "C"),
        ("**පිළිතුර:** (3)", "C"),
        ("එබැවින් නිවැරදි පිළිතුර වන්නේ 2 වන විකල්පයයි.", "B"),
        ("නිවැරදි පිළිතුර (4) වේ.", "D"),
        ("නිවැරදි පිළිතුර ගාල්ල වේ.", "C"),
        ("නිවැරදි පිළිතුර වන්නේ ගාල්ලයි.", "C"),
        ("පිළිතුර: ශ්‍රී ජයවර්ධනපුර", "D"),
        ("පිළිතුර: ගල්ල", ""),
        ("පිළිතුර: 1 හෝ 2", ""),
        ("පිළිතුර (1) නොවේ.", ""),
        ("Answer: 2.5", ""),
        ("Answer: 12", ""),
    ],
)
def test_reads_numbered_options_and_sinhala(reply, letter):
    assert picked(reply, SINHALA, firstIndex=1) == letter


@pytest.mark.parametrize(
    ("choices", "reply", "letters"),
    [
        (["4", "3", "2", "1"], "The answer is 1.", "D"),
        (["4", "6", "8", "9"], "The answer is 1.", ""),
        (["5", "-5", ".5"], "The answer is -5.", "B"),
        (["CO", "Co", "C"], "Answer: B", "B"),
        (["CO", "Co", "C"], "The answer is Co.", "B"),
        (["CO", "Co", "C"], "The answer is co.", ""),
        (["p ∨ ~q", "p ∨ q"], "Answer: B", "B"),
        (["[0, 1]", "(0, 1)"], r"\boxed{(0, 1)}", "B"),
        (["York", "New York"], "The answer is surely New York.", "B"),
        (["Rome", "Bern", "A and B"], "The answer is A and B.", "C"),
        (["Rome", "Bern", "None of these"], "Answer: A. No, the answer is none of these.", "C"),
        (["Rome", "Bern", "Rome"], "Answer: C", "AC"),
    ],
)
def test_tells_similar_options_apart(choices, reply, letters):
    assert picked(reply, choices) == letters


@pytest.mark.parametrize(
    ("gold", "fields"),
    [
        ("C", {}),
        ("(c)", {}),
        ("Oslo", {}),
        (3, {"firstIndex": 1}),
        ("3", {"firstIndex": 1}),
        (3.0, {"firstIndex": 1}),
        (2, {"firstIndex": 0}),
    ],
)
@pytest.mark.parametrize("choices", [CITIES, '["Rome", "Bern", "Oslo"]', {"text": CITIES, "label": "ABCDE"}])
def test_a_key_is_a_letter_a_number_or_the_text(gold, fields, choices):
    row = {"answer": gold, "choices": choices}
    verifier(**fields).check_gold(row)
    assert [verifier(**fields).verify(f"Answer: {key}", row) for key in "BC"] == ["wrong", "correct"]


def test_a_key_that_looks_like_a_label_can_be_text():
    row = {"answer": "B", "choices": ["B", "AB", "O"]}
    assert verifier(goldIsText=True).verify("The answer is option A.", row) == "correct"


@pytest.mark.parametrize(
    ("gold", "choices", "fields", "message"),
    [
        (2, CITIES, {}, "set verify.choice.firstIndex"),
        (0, CITIES, {"firstIndex": 1}, "names none of the 5 options"),
        ("F", CITIES, {}, "names none of the 5 options"),
        ("secret", CITIES, {}, "names none of the 5 options"),
        ("secret", None, {}, "set verify.choice.choices"),
        ("Secret", ["SECRET", "secret"], {}, "fits several options"),
        ("A", "secret, Bern", {}, "the column choices is neither"),
        (None, CITIES, {}, "the column answer is empty"),
    ],
)
def test_an_unreadable_key_is_reported_without_being_quoted(gold, choices, fields, message):
    with pytest.raises(RowError, match=message) as raised:
        verifier(**fields).check_gold({"answer": gold, "choices": choices})
    assert "secret" not in str(raised.value).lower()


@given(
    st.lists(st.sampled_from("ABCDE"), min_size=1), st.sampled_from(["Answer: {}", r"It is \boxed{{{}}}."])
)
def test_the_last_stated_answer_counts(letters, form):
    assert picked("\nLet me think again.\n".join(map(form.format, letters))) == letters[-1]
