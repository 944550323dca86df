"""Reads which option of a multiple-choice question a reply picks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from tracemill.verifiers.extraction import Statement, statements
from tracemill.verifiers.notation import tidy, unwrapped, wording

_NOUN = r"(?i:option|choice|letter|number|විකල්පය|අංක)"
_LABEL = re.compile(
    rf"""
      (?:{_NOUN}\ ?)? [(\[]\ ?(?P<bracketed>[A-Za-z]|\d\d?)\ ?[)\]]
    | {_NOUN}\ (?P<named>[A-Za-z]|\d\d?)\b
    | (?P<listed>[A-Za-z]|\d\d?) (?:\)|\ ?[.:](?=\ )|\ (?=වන|වැනි|වෙනි))
    | (?P<bare>
          (?:[A-Za-z]|\d\d?) (?=$|\ ?[,/&]\ ?\w\b|,\ |\ \(|\ -\ \w\w|\ (?:or|and|because|since|as|is|හෝ|සහ|ය|යි|වේ)(?!\w))
        | [B-HJ-Z] (?=\ [^\W\d]{{2}})  # "A" and "I" also begin sentences
      )
    """,
    re.X,
)
_FILLER = re.compile(r"(?i:(?:the|therefore|thus|then|clearly|indeed|actually|most|likely|probably),? )*")
_ALTERNATIVE = re.compile(r" ?(?:,? ?(?:or|and|හෝ|සහ) (?:maybe |possibly |perhaps )?|[,/&] ?)")
_MENTION = re.compile(r"(?<![\w)])\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b")
_DENIAL = re.compile(r"(?i)\b(?:not|no|none|neither|cannot|incorrect|wrong|tempting)\b|n't|නොවේ|වැරදි")


@dataclass(frozen=True)
class Options:
    texts: Sequence[str] = ()  # as `wording` gives them; empty if unknown
    first_number: int | None = None  # None unless the options are known to be numbered

    @property
    def count(self) -> int:
        return len(self.texts) or len(ascii_uppercase)

    def picked(self, reply: str) -> int | None:
        """The position of the option. None if the reply picks none, or several."""
        for statement in statements(reply):
            if positions := self._read(statement):
                return positions.pop() if len(positions) == 1 else None
        return None

    def with_text(self, text: str) -> set[int]:
        wanted = wording(text).replace(" ", "")
        return {n for n, option in enumerate(self.texts) if option.replace(" ", "") == wanted}

    def with_label(self, label: str) -> set[int]:
        first = 1 if self.first_number is None else self.first_number
        position = int(label) - first if label.isdecimal() else ord(label.upper()) - ord("A")
        return {position} if 0 <= position < self.count else set()

    def _read(self, statement: Statement) -> set[int]:
        text = unwrapped(tidy(statement.text)).strip("*_ ")
        same_text = self.with_text(text)
        # An option may itself read "B", "2" or "A and C". Only a lone label outranks that.
        if same_text and not self._is_lone_label(text):
            return {min(same_text)}
        if statement.kind == "closing" and _DENIAL.search(text):
            return set()
        text = _FILLER.sub("", text, count=1)
        found = self._leading_labels(text) or same_text
        if found or statement.kind == "box" or _DENIAL.search(text):
            return found
        mentioned = {n for match in _MENTION.finditer(text) for n in self.with_label(match[1] or match[2])}
        return mentioned or (self._quoted(text) if statement.kind == "announced" else set())

    def _is_lone_label(self, text: str) -> bool:
        return bool(re.fullmatch(r"\(?[A-Z]\)?|\(\d\)", text)) or (
            text.isdecimal() and self.first_number is not None
        )

    def _leading_labels(self, text: str) -> set[int]:
        label = _LABEL.match(text)
        if not label or (label["bare"] and label["bare"].isdecimal() and self._numbers_are_values):
            return set()
        found = self.with_label(label[label.lastgroup or 0])
        rest = text[label.end() :].strip()
        if not found or self.with_text(rest) & found:
            return found
        # "A or B", and also "(A) Rome or (B) Bern".
        for link in _ALTERNATIVE.finditer(rest):
            other = _LABEL.match(rest, link.end())
            if other and (link.start() == 0 or (other["bracketed"] and "or" in link[0])):
                is_remark = link[0].startswith(",") and rest[other.end() :].startswith(" is")
                found |= set() if is_remark else self.with_label(other[other.lastgroup or 0])
        return found

    @property
    def _numbers_are_values(self) -> bool:
        """Among lettered amounts, "the answer is 3" is an amount and not the third option."""
        return self.first_number is None and (not self.texts or bool(re.search(r"\d", "".join(self.texts))))

    def _quoted(self, text: str) -> set[int]:
        """The options whose text stands in a sentence, but not merely as part of a longer option."""
        sentence = wording(text)
        found = {
            option
            for option in self.texts
            if len(option) > 1 and re.search(rf"(?<!\S){re.escape(option)}(?![^\s,;])", sentence)
        }
        return {self.texts.index(one) for one in found if not any(one in other for other in found - {one})}
