import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from support.project import all_text, endpoint, number_in, questions
from support.teacher import FakeTeacher
from tracemill.card import markdown
from tracemill.card.recipe import source_name
from tracemill.sources.base import Source

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
markup = st.text("ab1 \n\\`*_[]()<>&#!|~$-.:;", min_size=1)


@given(markup)
def test_a_cell_shows_its_text_and_nothing_else(text):
    *_, cell = (token for token in MARKDOWN.parse(markdown.table(["h"], [[text]])) if token.type == "inline")
    assert {child.type for child in cell.children} <= {"text"}
    assert "".join(child.content for child in cell.children) == " ".join(text.split())


@given(markup)
def test_nothing_breaks_out_of_a_block(text):
    [fence] = MARKDOWN.parse(markdown.block(text))
    assert fence.content == f"{text}\n"


def test_the_card_tells_the_run(project):
    sampling = {"temperature": 0.7, "presencePenalty": 1.5, "ifUnsupported": "omit"}
    card = {"license": "mit", "sections": [{"title": "Intended <use>", "text": "For **tests**."}]}
    with FakeTeacher(lambda prompt, _: "word " * (4 * number_in(prompt) + 4)) as teacher:
        tpu = endpoint(teacher, sampling=sampling, prices={"input": 1000, "output": 2000})
        tpu["endpoint"]["provider"] = "vllm-tpu"
        project.source(questions(10)).run(
            teachers=[tpu],
            filters=[{"name": "long", "words": {"max": 32}}],
            publish={"card": card, "shuffleSeed": 3},
        )
    assert "presence_penalty" not in teacher.bodies[0]
    for line in [
        "license: mit",
        "8 rows, distilled from fake on 10 prompts. Of 10 rollouts, 8 were kept (80.00%).",
        "| Sampling applied | temperature=0.7 |",
        "| Asked for, but not applied | presence_penalty=1.5 |",
        "| long | 2 | 20.00% | 0 | over 32 words in the response |",
        "| long | 4 | 4 | 20 | 36 | 40 | 40 |",
        "| Discarded | 95 | 34.55% |",
        "| Cost | 0.58 |",
        "`shuffle(seed=3)`",
        "## Intended &lt;use&gt;\n\nFor **tests**.",
    ]:
        assert line in project.card


def test_the_published_recipe_names_nothing_private_and_builds_the_same_rows(project, monkeypatch):
    monkeypatch.setenv("HIDDEN_KEY", "hidden-value")
    (project.folder / "hidden").mkdir()
    project.source(questions(3), "hidden/prompts.jsonl").source(questions(1), "hidden/test.jsonl")
    overlap = {"source": {"uri": "hidden/test.jsonl"}, "columns": ["question"]}
    with FakeTeacher() as teacher:
        keyed = endpoint(teacher, model="/hidden/weights", pod={"serviceAccountName": "hidden"})
        keyed["endpoint"]["apiKey"] = {"secret": "hidden", "key": "HIDDEN_KEY"}
        rows = project.run(
            storage={"uri": "hidden/work"},
            sources=[{"uri": "hidden/prompts.jsonl"}],
            teachers=[keyed],
            filters=[{"name": "in-test", "overlap": overlap}],
        )
        published = all_text(project.out).lower()
        assert not any(private in published for private in ("hidden", str(teacher.port), str(project.folder)))

        project.source(questions(3)).source(questions(1), "test.jsonl")
        project.write_all(yaml.safe_load((project.out / "manifest.yaml").read_text()))
        project.command("run", "--teacher", teacher.url, "--publish", "out")
    assert project.rows() == rows


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("hf://datasets/org/name", "hf://datasets/org/name"),
        ("gs://bucket/team/{level}/books/{grade}/*.pdf", "{level}/{grade}/*.pdf"),
        ("s3://bucket", "*"),
        ("/home/me/prompts.csv", "prompts.csv"),
    ],
)
def test_a_source_is_named_without_its_place(uri, shown):
    assert source_name(Source(uri=uri)) == shown
