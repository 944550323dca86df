import hashlib
from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from tracemill.core.model import Column
from tracemill.core.records import Prompt
from tracemill.rules.base import Bounds, PromptScorer, Rule
from tracemill.rules.sameness import comparable, comparable_columns
from tracemill.sources.base import Reading

_SHINGLE_CHARS = 5  # characters, not words: some scripts have no spaces
_PERMUTATIONS = 128


class Duplicate(Rule):
    """The prompt repeats an earlier one, whatever its case, spacing or order of options.
    Prompts with different images always differ."""

    columns: Annotated[list[Column], Field(min_length=1, max_length=16)] | None = None
    """Compares these columns instead of the rendered turns."""
    max_similarity: Annotated[float, Field(ge=0.3, le=0.95)] | None = None
    """Also drops near-duplicates: the greatest Jaccard similarity of character 5-grams that passes,
    as MinHash estimates it."""

    @property
    def bounds(self) -> Bounds:
        return None, self.max_similarity or 0

    def columns_read(self) -> list[str]:
        return self.columns or []

    def prompt_scorer(self, parts: Sequence[str], reading: Reading) -> PromptScorer:
        seen: set[bytes] = set()
        nearest = _NearIndex(self.max_similarity) if self.max_similarity else None

        def score(prompt: Prompt) -> float:
            images = " ".join(image.digest for image in prompt.images)
            if self.columns:
                text = "\n".join(comparable_columns(prompt.columns, self.columns))
            else:
                text = "\n".join(comparable(turn.content) for turn in prompt.turns)
            key = hashlib.blake2b(f"{images}\n{text}".encode(), digest_size=12).digest()
            if key in seen:
                return 1
            seen.add(key)
            return nearest.add(text, images) if nearest else 0

        return score

    def describe(self, parts: Sequence[str]) -> str:
        near = f", or is over {self.max_similarity:g} similar to one" if self.max_similarity else ""
        return f"the prompt repeats an earlier one{near}"


class _NearIndex:
    def __init__(self, bound: float) -> None:
        from datasketch import MinHash, MinHashLSH

        self._bound = bound
        self._blank = MinHash(num_perm=_PERMUTATIONS)
        # Candidates are compared afterwards, so only a miss costs anything.
        self._index = MinHashLSH(threshold=bound, num_perm=_PERMUTATIONS, weights=(0.05, 0.95))
        self._kept: list[tuple[str, MinHash]] = []

    def add(self, text: str, images: str) -> float:
        """The similarity to the nearest earlier text that passed."""
        sketch = self._blank.copy()
        starts = range(max(1, len(text) - _SHINGLE_CHARS + 1))
        sketch.update_batch(list({text[start : start + _SHINGLE_CHARS].encode() for start in starts}))
        candidates = (self._kept[number] for number in self._index.query(sketch))
        similarity = max((sketch.jaccard(other) for shown, other in candidates if shown == images), default=0)
        if similarity <= self._bound:
            self._index.insert(len(self._kept), sketch)
            self._kept.append((images, sketch))
        return float(similarity)
