"""Separates reasoning from the answer, in whichever shape a server sent them."""

from tracemill.core.records import Answer

OPEN, CLOSE = "<think>", "</think>"


def split_reply(content: str, reasoning: str | None, thinking: bool | None) -> Answer:
    if thinking is False:
        # A mismatched parser can put a plain answer in the reasoning field: that is no answer.
        return Answer(content, "", content, closed=True)
    if reasoning:
        # A parser removes the closing tag, so only an answer shows that thinking ended.
        return _joined(reasoning, content, closed=bool(content.strip()))
    opened = content.lstrip().startswith(OPEN)
    thought, closed, answer = content.partition(CLOSE)
    # Tags in mid-text are an answer about tags, unless thinking was asked for.
    if closed and (thinking or opened or OPEN not in thought):
        return _joined(thought.lstrip().removeprefix(OPEN), answer, closed=True)
    if opened or thinking:
        return _joined(content.lstrip().removeprefix(OPEN), "", closed=False)
    return Answer(content, "", content, closed=True)


def _joined(reasoning: str, answer: str, *, closed: bool) -> Answer:
    reasoning, answer = reasoning.strip(), answer.strip()
    if not reasoning:
        return Answer(answer, "", answer, closed)
    if not closed:
        return Answer(f"{OPEN}\n{reasoning}", reasoning, "", closed)
    return Answer(f"{OPEN}\n{reasoning}\n{CLOSE}\n\n{answer}", reasoning, answer, closed)
