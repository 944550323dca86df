"""Prompts fall into fixed buckets by their digest. Shards and pods each take a span of buckets."""

from typing import NamedTuple

BUCKETS = 4096


def bucket_of(digest: str) -> int:
    return int(digest[:3], 16)


class Span(NamedTuple):
    first: int
    last: int

    def holds(self, digest: str) -> bool:
        return self.first <= bucket_of(digest) <= self.last

    def meets(self, other: "Span") -> bool:
        return self.first <= other.last and other.first <= self.last

    def covers(self, other: "Span") -> bool:
        return self.first <= other.first and other.last <= self.last

    def within(self, other: "Span") -> "Span":
        return Span(max(self.first, other.first), min(self.last, other.last))


def part_of(digest: str, parts: int) -> int:
    return bucket_of(digest) * parts // BUCKETS


def split_buckets(parts: int) -> list[Span]:
    """The spans that `part_of` sorts digests into."""
    starts = [-(-part * BUCKETS // parts) for part in range(parts + 1)]
    return [Span(starts[part], starts[part + 1] - 1) for part in range(parts)]
