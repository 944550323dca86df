"""The value in a statement, its unit, and exact arithmetic on plain numbers."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from tracemill.verifiers.extraction import statements
from tracemill.verifiers.notation import TEXT, tidy, unwrapped

# A decimal with this many significant digits and places may stand for a value that rounds to it.
ROUNDED_DIGITS = 6
ROUNDED_PLACES = 4

_SCALES = {"hundred": 2, "thousand": 3, "lakh": 5, "million": 6, "crore": 7, "billion": 9, "trillion": 12}
_MATHS_WORDS = (
    rf"(?:and|or|sqrt|sinh?|cosh?|tanh?|log|exp|inf|infinity|squared|cubed|percent|{'|'.join(_SCALES)})\b"
)
_FOREIGN_WORD = r"[\u0400-\u1fff\u3040-\ud7ff][\u0400-\u1fff\u3040-\ud7ff\u200d]*"
_SHORT_WORD = r"(?i:is|of|to|in|be|so|at|it|we|as|by|on|he|rs)"
_PROSE = re.compile(
    rf"{TEXT}|\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]+"
    rf"|(?P<word>(?<![\w{{^])(?!{_MATHS_WORDS})(?:[A-Za-z][a-z]{{2,}}|{_SHORT_WORD})(?:'s)?\b|{_FOREIGN_WORD})"
)
_WHOLE_FORMULA = re.compile(r"(\$\$?[^$]+\$\$?|\\\([^\n]+\\\)|\\\[.+\\\])\.?", re.S)
_REASON = re.compile(r",? (?:because|since|which|as shown)\b| \((?=[a-z]{3,} )")
_HEDGE = re.compile(
    r"(?i)\b(?:not|cannot|than|between|at least|at most|if|negative|minus|half|twice|root)\b|n't"
)
_CONCLUSION = re.compile(r"(?:Therefore|Thus|So|Hence)\b.*[.!]$")

_SYMBOL = r"(?:[cmkd]m|[km]g|m[lL]|ft|lbs?|oz|hrs?|min|sec|mph|[ap]\.?m|m/s|km/h)\b"
# Atomic groups, as Python before 3.11.5 (Debian 12's too) gets a possessive repeat of a group wrong.
_UNIT = re.compile(
    rf"""(?:(?<=[\d}})])|(?<=\\pi))
    (?>(?: (?>(?:\ |/|\\cdot)*)
        (?: \\(?:text|mathrm|mbox)\ ?\{{(?!\ ?(?:or|and|not)\b)(?:[^{{}}\d]|(?<=\^)\d)+\}} | % | \\Omega
          | (?<=\ )(?:{_SYMBOL}|(?!{_MATHS_WORDS})[a-z]{{4,}}) | {_FOREIGN_WORD} )
        (?:\^\{{?-?\d\}}?)?
    )+)$""",
    re.X,
)
_NOT_A_UNIT = re.compile(
    r"\b(?:is|not|or|than|more|less|times|dozens?|[a-z]*(?:tenth|dth|nth)s)\b(?<!months)"
)
_UNIT_NAMES = {
    name: symbol
    for symbol, names in {
        "mm": "millimeter millimetre", "cm": "centimeter centimetre", "m": "meter metre",
        "km": "kilometer kilometre", "in": "inch inche", "ft": "foot feet", "yd": "yard", "mi": "mile",
        "g": "gram", "kg": "kilogram", "lb": "lb pound", "oz": "ounce", "ml": "milliliter millilitre",
        "l": "liter litre", "s": "sec second", "min": "min minute", "h": "hr hour", "d": "day", "wk": "week",
        "mo": "month", "yr": "year", "¢": "cent", "$": "dollar",
    }.items()
    for name in names.split()
}  # fmt: skip
_DEGREES = re.compile(r"\^ ?(?:\\circ|\{ ?\\circ ?\})(?: ?[CF]$)?|\\degree")
_DECIMAL = re.compile(
    r"([-+]?(?:\d+\.?\d*|\.\d+))(?:(?:[eE]|(?:\\times|\\cdot|[*x])10\^)\{?([-+]?\d{1,3})\}?)?"
)
_FRACTION = re.compile(r"([-+]?)(?:\\frac\{(-?\d+)\}\{(\d+)\}|(\d+)\.?/(\d+))")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?")


class Quantity(NamedTuple):
    formula: str
    unit: str

    @property
    def symbol(self) -> str | None:
        """The unit's short name, if it is a common one. Others have too many spellings to compare."""
        name = self.unit.lower()
        return _UNIT_NAMES.get(name.removesuffix("s")) or (name if re.fullmatch("[a-z]{1,2}", name) else None)


class Number(NamedTuple):
    value: Fraction
    margin: Fraction  # how far from it a value may lie and still be meant

    def equals(self, other: "Number") -> bool:
        return abs(self.value - other.value) <= max(self.margin, other.margin)


def final_value(reply: str) -> str | None:
    """The last value that a reply gives as its answer. Only a bare value can correct a box."""
    found = statements(reply)
    has_box = any(statement.kind == "box" for statement in found)
    in_words = None
    for text, kind, _ in found:
        if kind == "box" or _WHOLE_FORMULA.fullmatch(text):
            return tidy(text)
        claim = re.sub(r"(?<=\d) equals ", " = ", _REASON.split(tidy(text))[0])
        pieces = _PROSE.sub(lambda token: "\n" if token["word"] else token[0], claim).split("\n")
        values = [piece.strip(" ,.:") for piece in pieces if re.search(r"\d|\\[a-z]", piece)]
        if len(pieces) == 1 and (values or (kind == "announced" and not has_box)):
            return claim or None
        if has_box or _HEDGE.search(claim):
            continue
        if kind == "announced" and values:
            return values[0] if len(values) == 1 else claim
        if len(values) == 1 and (len(text.split()) <= 3 or _CONCLUSION.match(text)):
            return values[0]
        if kind == "announced" or len(text.split()) == 1:
            in_words = in_words or claim
    return in_words


def quantity(text: str) -> Quantity:
    """Splits tidy text into a formula and the unit that follows it."""
    text = _DEGREES.sub("", text).strip(" €£¥₹")
    text = re.sub(r"(?<=\d) ?(?:\\text\{ ?percent\}|percent\b)", "%", text)
    for word, power in _SCALES.items():
        text = re.sub(rf"(?<=\d) ?(\\text\{{)? ?{word}\b", rf"\\times10^{{{power}}} \1", text)
    text = text.replace(r"\text{}", "")
    exact, _, rounded = (part.strip() for part in text.partition(r"\approx"))
    is_name = rounded and not re.search(r"\d|\\pi", re.sub(r"_\{?\w+", "", exact))
    text = rounded if is_name else exact
    unit = _UNIT.search(text)
    if not unit or _NOT_A_UNIT.search(unit[0]) or (unit[0].strip() == "%" and text.count("%") > 1):
        return Quantity(unwrapped(text), "")
    return Quantity(unwrapped(text[: unit.start()]), re.sub(r"[ .]", "", unwrapped(unit[0])))


def plain_number(formula: str) -> Number | None:
    if _GROUPED.fullmatch(formula):
        formula = re.sub("[, ]", "", formula)
    formula = re.sub(r"(?<!\d) | (?!\d)", "", formula)
    if fraction := _FRACTION.fullmatch(formula):
        sign, top, bottom = fraction[1], int(fraction[2] or fraction[4]), int(fraction[3] or fraction[5])
        return Number(Fraction(-top if sign == "-" else top, bottom), Fraction(0)) if bottom else None
    if decimal := _DECIMAL.fullmatch(formula):
        written = Decimal(f"{decimal[1]}e{decimal[2] or 0}")
        _, digits, last_place = written.as_tuple()
        value = Fraction(written)
        is_rounded = len(digits) >= ROUNDED_DIGITS and -int(last_place) >= ROUNDED_PLACES
        return Number(value, Fraction(10) ** int(last_place) / 2 if is_rounded else Fraction(0))
    return None
