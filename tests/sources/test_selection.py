import datetime
import decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from tracemill.core.errors import ManifestError, RowError
from tracemill.sources.base import Source
from tracemill.sources.selection import selected_rows
from tracemill.sources.values import Cleaner
from tracemill.store.packing import pack, unpack


@pytest.fixture
def select(reading, save):
    def select(name, content, required=(), **fields):
        save(name, content)
        return list(
            selected_rows(Source(uri=name, **fields), reading, dict.fromkeys(required, "prompt.user"))
        )

    return select


def test_where_and_columns_see_a_header_in_any_spelling(select):
    content = "Level,Question Text\neasy,{{ 7*7 }}\nhard,b\n"
    fields = {"where": 'level == "easy"', "columns": {"prompt": "Q: {{ question_text }}"}}
    (row,) = select("a.csv", content, ["prompt"], **fields)
    assert row.values == {"level": "easy", "question_text": "{{ 7*7 }}", "prompt": "Q: {{ 7*7 }}"}
    assert row.origin == "a.csv, row 2"


def test_a_row_that_where_cannot_judge_is_kept_with_its_error(select):
    rows = select("a.jsonl", '{"n": 9}\n{"n": "x"}\n{"n": 1}\n{}\n', where="n > 5")
    assert [(row.number, bool(row.error)) for row in rows] == [(1, False), (2, True), (4, True)]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"required": ["promt"]}, r"prompt.user: a.csv has no column promt \(did you mean prompt\?\)"),
        ({"where": "level"}, r"sources\[0\].where: a.csv has no column level$"),
        ({"columns": {"b": "{{ level }}"}}, r"sources\[0\].columns.b: a.csv has no column level$"),
    ],
)
def test_a_missing_column_names_the_field_that_wants_it(select, fields, message):
    with pytest.raises(ManifestError, match=message):
        select("a.csv", "prompt\nx\n", **fields)


@pytest.mark.parametrize(
    "fields",
    [
        {"uri": "a.csv", "split": "test"},
        {"uri": "a.csv", "encoding": "base64"},
        {"uri": "hf://datasets/a/b", "passages": {}},
        {"datasetRef": "a", "sheet": "b"},
    ],
)
def test_a_field_that_would_be_ignored_is_refused(fields):
    with pytest.raises(ValidationError, match=list(fields)[1]):
        Source.model_validate(fields)


@pytest.mark.parametrize(
    ("value", "cleaned", "repaired"),
    [
        ("a\0\u2028\u200d", "a\0\u2028\u200d", False),
        ({"k\ud835": ["\ud835x"]}, {"k\ufffd": ["\ufffdx"]}, True),
        ((True, 2**63), [True, str(2**63)], False),
        ([datetime.date(2024, 2, 1), decimal.Decimal("1.50")], ["2024-02-01", "1.50"], False),
    ],
)
def test_values_become_storable(value, cleaned, repaired):
    cleaner = Cleaner()
    assert (cleaner.clean(value), cleaner.repaired) == (cleaned, repaired)


def test_a_file_is_set_aside_without_its_folders():
    cleaner = Cleaner()
    blob = cleaner.clean({"audio": {"bytes": b"abc", "path": "C:\\Users\\me\\a.wav"}})["audio"]
    assert (blob.path, cleaner.files) == ("a.wav", {blob.digest: b"abc"})


def test_deep_nesting_fails_the_row():
    value = []
    for _ in range(40):
        value = [value]
    with pytest.raises(RowError, match="nested"):
        Cleaner().clean(value)


texts = st.text(st.characters(exclude_categories=()))
scalars = st.none() | st.integers() | st.floats(allow_nan=False) | texts | st.datetimes() | st.uuids()


@given(st.recursive(scalars, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8))
def test_any_cleaned_value_survives_storage(value):
    cleaned = Cleaner().clean(value)
    assert unpack(pack(cleaned)) == cleaned
