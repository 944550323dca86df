import re
from collections import deque
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from tracemill.core.errors import RowError
from tracemill.core.records import Outcome
from tracemill.verifiers import math_pool
from tracemill.verifiers.base import Verifier
from tracemill.verifiers.extraction import LONGEST_STATEMENT, MOST_STATEMENTS
from tracemill.verifiers.notation import cell_text, tidy, wording
from tracemill.verifiers.options import Options
from tracemill.verifiers.quantities import Quantity, final_value, plain_number, quantity

_LETTER = re.compile(r"\(? ?([A-Z]) ?\)?")
_LETTERS = re.compile(r"[A-H](?:(?:, ?| and )?[A-H])*")  # the key of a question with several right options
_LETTERED_VALUE = re.compile(r"(?<![\w\\])\(([A-H])\)(?=[,:]? ([^\n]{1,100}))")
_VALUE_END = re.compile(r"[,.;] | \([A-H]\)")
_TIME = re.compile(r"\d\d?:[0-5]\d")
_WORDS = re.compile(r"[^\d\\+*/^=<>(){}|,_-]+")
_ASSIGNED = re.compile(r"^[A-Za-z](?:_\w|_\{\w+\})? ?= ?")
_ONE_LETTER_UNIT = re.compile(r"(?<=\d) [mgsJKLNVW]$")


class Math(Verifier):
    """The final answer has the gold one's value. A gold that is a letter is compared as a letter."""

    timeout_seconds: Annotated[float, Field(gt=0, le=600)] = 5
    """CPU time for comparing one answer; 5 by default. One that needs more is timed out, not wrong."""

    def check_gold(self, row: Mapping[str, Any]) -> None:
        formula = self._gold(row).formula
        if (
            plain_number(_ASSIGNED.sub("", formula))
            or _LETTER.fullmatch(formula)
            or _WORDS.fullmatch(formula)
        ):
            return
        outcome = math_pool.compare(formula, None, self.timeout_seconds)
        if outcome != "correct":
            in_time = " within verify.math.timeoutSeconds" if outcome == "timed-out" else ""
            raise RowError(f"the column {self.gold} cannot be read as mathematics{in_time}")

    def verify(self, answer: str, row: Mapping[str, Any]) -> Outcome:
        gold = self._gold(row)
        if (key := _LETTER.fullmatch(gold.formula)) and (picked := Options().picked(answer)) is not None:
            return "correct" if picked == ord(key[1]) - ord("A") else "wrong"
        stated = final_value(answer)
        if not stated:
            return "no-answer"
        given = quantity(stated)
        if key and (letters := _letters_given_to(given, answer)):
            return "correct" if letters == {key[1]} else "wrong"
        if gold.symbol and given.symbol and gold.symbol != given.symbol:  # 5 m is not 5 cm
            return "wrong"
        outcome = self._compare(gold.formula, given.formula)
        if outcome == "wrong" and (gold.unit == "%") != (given.unit == "%"):
            return self._compare(_as_share(gold), _as_share(given))
        return outcome

    def _gold(self, row: Mapping[str, Any]) -> Quantity:
        text = cell_text(row.get(self.gold), self.gold)
        if r"\boxed" in text or "####" in text:  # a worked solution
            text = final_value(text) or ""
        if len(text) > LONGEST_STATEMENT or not (gold := quantity(tidy(text))).formula:
            raise RowError(f"the column {self.gold} holds no final answer")
        return gold

    def _compare(self, gold: str, given: str) -> Outcome:
        same = _compare_plainly(gold, given)
        if same is None:
            return math_pool.compare(gold, given, self.timeout_seconds)
        return "correct" if same else "wrong"


def _compare_plainly(gold: str, given: str) -> bool | None:
    """None where it takes algebra to tell."""
    if ("=" in gold) != ("=" in given):
        plain_gold, plain_given = _ASSIGNED.sub("", gold), _ASSIGNED.sub("", given)
    else:
        plain_gold, plain_given = gold, given
    wanted, got = plain_number(plain_gold), plain_number(_ONE_LETTER_UNIT.sub("", plain_given))
    if _squeezed(gold) == _squeezed(given):
        return True
    if wanted and got:
        return wanted.equals(got)
    if _LETTER.fullmatch(gold) or (_TIME.fullmatch(gold) and _TIME.fullmatch(given)):  # 3:30 is not 4:40
        return False
    if _LETTERS.fullmatch(gold) and _LETTERS.fullmatch(given):
        return sorted(re.findall("[A-H]", gold)) == sorted(re.findall("[A-H]", given))
    if _WORDS.fullmatch(gold) and _WORDS.fullmatch(given):  # as products, "listen" would equal "silent"
        is_product = len(gold) <= 3 and len(given) <= 3 and not re.search("[eiou]", gold)
        return wording(gold) == wording(given) or (None if is_product else False)
    return None


def _letters_given_to(value: Quantity, reply: str) -> set[str]:
    """A reply may box an option's value, having named the option beside it: "(C) 12"."""
    return {
        option[1]
        for option in deque(_LETTERED_VALUE.finditer(reply), MOST_STATEMENTS)
        if _compare_plainly(quantity(_VALUE_END.split(tidy(option[2]))[0]).formula, value.formula)
    }


def _squeezed(formula: str) -> str:
    return re.sub(r"(?<![\d,]) | (?!\d)", "", formula)


def _as_share(amount: Quantity) -> str:
    if amount.unit != "%":
        return amount.formula
    return rf"{amount.formula}\times10^{{-2}}"
