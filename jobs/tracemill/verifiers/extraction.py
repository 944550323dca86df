"""Finds the places where a reply states its answer. What a statement means is up to each verifier.

A reply may loop for megabytes. It is scanned a fixed number of times, and only a bounded number of
statements of bounded length go on to be read.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

MOST_STATEMENTS = 32
LONGEST_STATEMENT = 1000

_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s{0,4}\{)|\\.|[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$,;]|\\[][(), ]|\\q?quad|\\text|[{}]|and|or)*")
_TAG = re.compile(rf"<answer>((?:(?!</?answer>).){{0,{LONGEST_STATEMENT}}})(?:</answer>|\Z)", re.I | re.S)
_ANNOUNCEMENT = re.compile(
    r"""
      \banswer (?:\ (?:to|for)\ [^.:\n]{1,60}?)? [*_]{0,2}\ (?:is|would\ be|should\ be|must\ be|will\ be)\b
    | \banswers\ are\b
    | \b(?:correct|right|best|closest)\ (?:option|choice|statement|one)\ is\b
    | \banswers? [*_"}\ ]{0,3} [:：=]
    | ^[\#*\ ]{0,8} (?:final\ )?answer [*\ ]{0,4}$
    | ^(?:(?-i:A):|\#\#\#\#) (?=.{1,200}\s{0,20}\Z)  # elsewhere these begin an option or a heading
    | (?:පිළිතුර|විකල්පය\ (?=වන්නේ|නම්)) \ ?(?:වන්නේ|වනුයේ|නම්|[*]{0,2}:|(?=[(*\d]))
    | 答案[是为:：]
    """,
    re.I | re.M | re.X,
)
_LEAD_IN = re.compile(r"(?:[\s:]|\*\*(?=[\s:]))*")
_SENTENCE = re.compile(r"(?:\$\$.*?\$\$|\\\[.*?\\\]|[^\n])*?(?:(?<!\\right)[.!。](?=\s)|(?=\n|</)|\Z)", re.S)
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_SENTENCE_BREAK = re.compile(r"(?<=[a-z$)\d][.!])\s+(?=[A-Z])")


class Statement(NamedTuple):
    text: str
    kind: Literal["box", "announced", "closing"]


def statements(reply: str) -> list[Statement]:
    """The most binding first: marked answers from last to first, then how the reply closes."""
    boxes = list(_boxes(reply))
    marked = [(start, Statement(text, "box")) for start, _, text in boxes]
    marked += [
        (position, Statement(text.strip(), "announced"))
        for position, text in _announcements(reply)
        if not any(start < position < end for start, end, _ in boxes)
    ]
    found = [statement for _, statement in sorted(marked, key=lambda item: -item[0])]
    found += [Statement(text.strip(), "closing") for text in _closing(reply)]
    return [statement for statement in found if 0 < len(statement.text) <= LONGEST_STATEMENT]


def _boxes(reply: str) -> Iterator[tuple[int, int, str]]:
    """Start, end and content. Boxes with only "and", "or" or a comma between them are one list."""
    lists: list[tuple[int, int, list[str]]] = []
    for box, end in deque(_closed_boxes(reply), MOST_STATEMENTS):
        start, items = box.start(), []
        if lists and start < lists[-1][1]:
            continue  # a box around a box
        gap = reply[lists[-1][1] : start] if lists else ""
        if re.search(r"(?<!\\)[,;]|and|or", gap) and _BETWEEN_LISTED_BOXES.fullmatch(gap):
            start, _, items = lists.pop()
        lists.append((start, end + 1, [*items, reply[box.end() : end].strip()]))
    for start, end, items in lists:
        yield start, end, ", ".join(dict.fromkeys(items))


def _closed_boxes(reply: str) -> Iterator[tuple[re.Match[str], int]]:
    opened: list[re.Match[str]] = []
    for token in _BRACE.finditer(reply):
        if token["box"] or token[0] == "{":
            opened.append(token)
        elif token[0] == "}" and opened and (opening := opened.pop())["box"]:
            yield opening, token.start()


def _announcements(reply: str) -> Iterator[tuple[int, str]]:
    for tag in deque(_TAG.finditer(reply), MOST_STATEMENTS):
        yield tag.start(), tag[1]
    for phrase in deque(_ANNOUNCEMENT.finditer(reply), MOST_STATEMENTS):
        rest = _LEAD_IN.sub("", reply[phrase.end() : phrase.end() + 2 * LONGEST_STATEMENT], count=1)
        if sentence := _SENTENCE.match(rest):
            yield phrase.start(), sentence[0]


def _closing(reply: str) -> Iterator[str]:
    """What is bold in the last line, then the last sentence."""
    line = reply.rstrip().rpartition("\n")[2][-2 * LONGEST_STATEMENT :]
    yield ", ".join(bold for bold in _BOLD.findall(line) if not bold.endswith(":"))
    yield _SENTENCE_BREAK.split(line)[-1]
