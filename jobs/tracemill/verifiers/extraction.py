"""Finds the places where a reply states its answer. What a statement means is up to each verifier.

A reply may loop for megabytes. It is scanned a fixed number of times, and only a bounded number of
statements of bounded length go on to be read.
"""

import re
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from typing import Literal, NamedTuple

MOST_STATEMENTS = 32
LONGEST_STATEMENT = 1000

_BOX = re.compile(r"\\(?:boxed|fbox)\s{0,4}\{")
_BRACELESS_BOX = re.compile(r"\\boxed ([^\s{}$]{1,40})(?=\$)")
_BRACE = re.compile(rf"(?P<box>{_BOX.pattern})|\\.|[{{}}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$,;]|\\[][(), ]|\\q?quad|\\text|[{}]|and|or)*")
_TAG = re.compile(rf"<answer>((?:(?!</?answer>).){{0,{LONGEST_STATEMENT}}})(?:</answer>|\Z)", re.I | re.S)
_ANNOUNCEMENT = re.compile(
    r"""
      \banswer (?:\ (?:to|for|among|based\ on)\ [^.:\n]{1,60}?)?
        [*_]{0,2}\ (?:is|would\ be|should\ be|must\ be|will\ be)\b
    | \banswers\ are\b
    | \b(?:correct|right|best|closest)\ (?:option|choice|statement|one)\ is\b
    | (?<![a-z])answers? [*_"}\ ]{0,3} [:：=]
    | ^[\#*\ ]{0,8} (?:final\ )?answer [*\ ]{0,4}$
    | ^(?:(?-i:A):|\#\#\#\#) (?=.{1,200}\s{0,20}\Z)  # elsewhere these begin an option or a heading
    | (?:පිළිතුර|විකල්පය\ (?=වන්නේ|නම්)) \ ?(?:වන්නේ|වනුයේ|නම්|[*]{0,2}:|(?=[(*\d]))
    | නිවැරදි\ (?:පිළිතුර|විකල්පය)\ (?!වන්නේ|වනුයේ|නම්)
    | 答案[是为:：]
    """,
    re.I | re.M | re.X,
)
_LEAD_IN = re.compile(
    r"(?:[\s:]|\*\*(?=[\s:])|(?:therefore|thus|then|clearly|indeed|actually|most likely|likely|probably),? )*"
)
_JSON_VALUE = re.compile(r'"((?:[^"\\]|\\.)*)"|([-+.\deE]+)(?=\s*[,}])')
_SENTENCE = re.compile(r"(?:\$\$.*?\$\$|\\\[.*?\\\]|[^\n])*?(?:(?<!\\right)[.!。](?=\s)|(?=\n|</)|\Z)", re.S)
_BOLD = re.compile(r"\*\*([^*\n]+)\*\*")
_SENTENCE_BREAK = re.compile(r"(?<=[a-z$)\d][.!])\s+(?=[A-Z])")


class Statement(NamedTuple):
    text: str
    kind: Literal["box", "announced", "closing"]
    line: str = ""  # the rest of an announcement's line, as a full stop may only end an abbreviation


class _Box(NamedTuple):
    start: int
    end: int
    text: str | None  # None if it never closes, or is too long to read


def statements(reply: str) -> list[Statement]:
    """The most binding first: marked answers from last to first, then how the reply closes."""
    boxes = list(_boxes(reply))
    marked = [(box.start, None if box.text is None else Statement(box.text, "box")) for box in boxes]
    marked += [
        (position, statement)
        for position, statement in _announcements(reply)
        if not any(box.start < position < box.end for box in boxes)
    ]
    found = [statement for _, statement in sorted(marked, key=lambda item: -item[0])]
    found += [Statement(text.strip(), "closing") for text in _closing(reply)]
    # A box that cannot be read may well correct what came before it, so reading stops there.
    readable = filter(None, takewhile(bool, found))
    return [statement for statement in readable if 0 < len(statement.text) <= LONGEST_STATEMENT]


def _boxes(reply: str) -> Iterator[_Box]:
    """Boxes with only "and", "or" or a comma between them are one list."""
    lists: list[tuple[int, int, list[str]]] = []
    for opening, closing in deque(_box_spans(reply), MOST_STATEMENTS):
        start, items = opening.start(), list[str]()
        if closing is None or closing - opening.end() > LONGEST_STATEMENT:
            yield _Box(start, opening.end(), None)
            continue
        if lists and start < lists[-1][1]:
            continue  # a box around a box
        gap = reply[lists[-1][1] : start] if lists else ""
        if _BETWEEN_LISTED_BOXES.fullmatch(gap) and re.search(r"(?<!\\)[,;]|and|or", gap):
            start, _, items = lists.pop()
        lists.append((start, closing + 1, [*items, reply[opening.end() : closing].strip()]))
    for start, end, items in lists:
        text = ", ".join(dict.fromkeys(items))
        yield _Box(start, end, text if len(text) <= LONGEST_STATEMENT else None)
    for box in deque(_BRACELESS_BOX.finditer(reply), MOST_STATEMENTS):
        yield _Box(box.start(), box.end(), box[1])


def _box_spans(reply: str) -> Iterator[tuple[re.Match[str], int | None]]:
    """Each box's opening and where it closes, and then the last one that never does."""
    first = _BOX.search(reply)
    depth, opened = 0, deque[tuple[int, re.Match[str]]](maxlen=MOST_STATEMENTS)
    for token in _BRACE.finditer(reply, first.start() if first else len(reply)):
        if token["box"]:
            opened.append((depth, token))
        depth += 1 if token["box"] or token[0] == "{" else -1 if token[0] == "}" else 0
        if opened and opened[-1][0] == depth:
            yield opened.pop()[1], token.start()
    if opened:
        yield opened[-1][1], None


def _announcements(reply: str) -> Iterator[tuple[int, Statement]]:
    for tag in deque(_TAG.finditer(reply), MOST_STATEMENTS):
        yield tag.start(), Statement(tag[1].strip(), "announced")
    for phrase in deque(_ANNOUNCEMENT.finditer(reply), MOST_STATEMENTS):
        rest = _LEAD_IN.sub("", reply[phrase.end() : phrase.end() + 2 * LONGEST_STATEMENT], count=1)
        if '"' in phrase[0] and (value := _JSON_VALUE.match(rest)):
            yield phrase.start(), Statement((value[1] or value[2] or "").strip(), "announced")
        elif sentence := _SENTENCE.match(rest):
            yield phrase.start(), Statement(sentence[0].strip(), "announced", rest.partition("\n")[0])


def _closing(reply: str) -> Iterator[str]:
    """What is bold in the last line, then the last sentence."""
    line = reply.rstrip().rpartition("\n")[2][-2 * LONGEST_STATEMENT :]
    yield ", ".join(bold for bold in _BOLD.findall(line) if not bold.endswith(":"))
    yield _SENTENCE_BREAK.split(line)[-1]
