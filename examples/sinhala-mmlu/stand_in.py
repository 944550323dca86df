"""Stands in for a model. It writes questions by blanking a word, and answers them from the books."""

import json
import re
import sys
from pathlib import Path

BLANK = "____"


def question_on(sentence: str) -> dict[str, object]:
    choices = sorted(set(sentence.split()), key=lambda word: (-len(word), word))[:4]
    hidden = choices[0]
    choices.sort()
    # Models get some keys wrong, which the blind check is there to catch.
    key = choices.index(hidden) if "තේ" not in sentence.split() else (choices.index(hidden) + 1) % 4
    return {"question": sentence.replace(hidden, BLANK) + ".", "choices": choices, "answer": key + 1}


def answer(prompt: str) -> str:
    books = "".join(path.read_text("utf-8") for path in Path(__file__).parent.glob("*/*/*.txt"))
    question = prompt.splitlines()[0]
    for number, choice in re.findall(r"^(\d)\. (.+)$", prompt, re.MULTILINE):
        if question.replace(BLANK, choice) in books:
            return f"Only {choice} makes this a true sentence, so that is the missing word.\nAnswer: {number}"
    return "None of the options fits."


prompt = sys.stdin.buffer.read().decode()
if prompt.startswith("Write"):
    sentences = re.findall(r"([\u0d80-\u0dff][^.\n]+)\.", prompt)
    reply = json.dumps({"questions": [question_on(sentence) for sentence in sentences]}, ensure_ascii=False)
else:
    reply = answer(prompt)
sys.stdout.buffer.write(reply.encode())
