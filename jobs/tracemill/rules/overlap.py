from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Self

import regex
from pydantic import Field, model_validator

from tracemill.core.errors import ManifestError
from tracemill.core.model import Column, Share
from tracemill.core.records import Prompt
from tracemill.rules.base import Bounds, PromptScorer, Rule
from tracemill.rules.repetition import ngrams
from tracemill.rules.sameness import comparable_columns
from tracemill.sources.base import Reading, Source

_WORD = regex.compile(r"\w+")  # this module's \w takes in vowel signs and joiners; that of `re` does not


class Overlap(Rule):
    """The prompt is in another source, such as a test set, whatever its case, spacing or order of options."""

    source: Source
    """The rows to stay clear of. Their text is neither stored nor published."""
    columns: Annotated[list[Column], Field(min_length=1, max_length=16)]
    """The columns to compare. The source's own `columns` can give them these names."""
    ngram: Annotated[int, Field(ge=2, le=64)] | None = None
    """Also drops a prompt that shares a run of this many words with the source."""
    max_share: Share = 0
    """With `ngram`, the greatest share of the prompt's n-grams that may be in the source."""

    @model_validator(mode="after")
    def _share_needs_ngram(self) -> Self:
        if self.max_share and not self.ngram:
            raise ValueError("maxShare needs ngram")
        return self

    @property
    def bounds(self) -> Bounds:
        return None, self.max_share

    def columns_read(self) -> list[str]:
        return self.columns

    def sources_read(self) -> list[Source]:
        return [self.source]

    def prompt_scorer(self, parts: Sequence[str], reading: Reading) -> PromptScorer:
        from tracemill.sources.selection import selected_rows

        whole: set[tuple[str, ...]] = set()
        runs: set[tuple[str, ...]] = set()
        reading = replace(reading, field=f"{reading.field}.overlap.source", wanted=frozenset(self.columns))
        for row in selected_rows(self.source, reading, required=dict.fromkeys(self.columns, reading.field)):
            texts = comparable_columns(row.values, self.columns)
            whole.add(tuple(texts))
            runs |= self._runs(texts)
        if not whole:
            raise ManifestError(f"{reading.field} has no rows, so nothing would be checked")

        def score(prompt: Prompt) -> float:
            texts = comparable_columns(prompt.columns, self.columns)
            if tuple(texts) in whole:
                return 1
            own = self._runs(texts)
            return len(own & runs) / len(own) if own else 0

        return score

    def _runs(self, texts: list[str]) -> set[tuple[str, ...]]:
        return (
            {run for text in texts for run in ngrams(_WORD.findall(text), self.ngram)}
            if self.ngram
            else set()
        )

    def describe(self, parts: Sequence[str]) -> str:
        shared = f", or shares word {self.ngram}-grams with it" if self.ngram else ""
        return f"the prompt is in a held-out source, by {' and '.join(self.columns)}{shared}"
