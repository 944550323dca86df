"""Which rows become prompts, and what becomes of their columns."""

import pytest

from support.project import endpoint, manifest, questions, read_rows
from support.teacher import FakeTeacher
from tracemill.core.errors import ManifestError


def test_a_dropped_row_does_not_cost_its_copy_its_place(project):
    rows = [{"id": terms, "question": "Same?", "terms": terms} for terms in ("closed", "open")]
    filters = [
        {"name": "terms", "pattern": {"forbid": "closed"}, "in": ["columns.terms"]},
        {"name": "repeat", "duplicate": {"maxSimilarity": 0.8}},
    ]
    with FakeTeacher() as teacher:
        assert [row["id"] for row in project.source(rows).run(teacher, filters=filters)] == ["open"]


def test_a_conversation_that_cannot_be_sent_whole_fails(project):
    def user(*parts):
        return {"role": "user", "content": list(parts)}

    one, two = ({"type": "text", "text": text} for text in ("One.", "Two."))
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}
    talks = [[user(one, two), call], [user({"type": "image_url"}, one)], [user(one), call, user(two)]]
    with FakeTeacher() as teacher:
        project.source({"talk": talk} for talk in talks)
        project.run(teacher, prompt={"messages": "talk"}, gates={"maxFailedShare": 1})
    assert (list(teacher.asked), project.stats["failed"]) == (["One.\nTwo."], 2)


def test_a_wide_pattern_does_not_take_in_the_runs_own_output(project):
    fields = {"sources": [{"uri": "**/*.jsonl"}], "publish": {"layout": "responses", "format": "jsonl"}}
    with FakeTeacher() as teacher:
        assert project.source(questions(2)).run(teacher, **fields) == project.run(teacher, **fields)


def test_an_upstreams_rollouts_of_one_prompt_get_ids_of_their_own(project):
    with FakeTeacher() as teacher:
        first = project.source(questions(1)).spec(teachers=[endpoint(teacher, rollouts=2)])
        rating = {"user": "Rate {{ messages[-1].content }}"}
        second = project.spec(
            teacher, sources=[{"datasetRef": "demo"}], prompt=rating, publish={"uri": "rated"}
        )
        project.write_all(manifest(first), manifest(second, "rated")).command("run")
    assert [row["id"] for row in read_rows(project.folder / "rated")] == ["q0", "q0#1"]


def test_a_reply_never_overwrites_the_sources_column(project):
    schema = {"type": "object", "properties": {"gold": {"type": "string"}}}
    with FakeTeacher(lambda prompt, _: '{"gold": "new"}' if prompt.endswith("0") else "{}") as teacher:
        fields = {"prompt": {"user": "{{ question }}", "schema": schema}, "publish": {"layout": "rows"}}
        rows = project.source(questions(2)).run(teacher, **fields)
    assert [(row["source_gold"], row["gold"]) for row in rows] == [("0", "new"), ("1", None)]


def test_any_column_can_be_named(project):
    with FakeTeacher() as teacher:
        project.source([{"Frage (DE)": "Warum?"}]).run(
            teacher, prompt={"user": '{{ columns["Frage (DE)"] }}'}
        )
        with pytest.raises(ManifestError, match="has no column Frage D"):
            project.run(teacher, prompt={"user": '{{ columns["Frage D"] }}'})
    assert list(teacher.asked) == ["Warum?"]


def test_prompts_that_no_teacher_is_given_are_counted(project):
    with FakeTeacher() as teacher:
        project.source(questions(6)).run(teachers=[endpoint(teacher, where="gold | int < 4")])
        with pytest.raises(ManifestError, match=r"teachers\[0\]: its where"):
            project.run(teachers=[endpoint(teacher, where="gold == 'x'")])
    assert project.stats["unasked"] == 2 and "on 4 prompts" in project.card
