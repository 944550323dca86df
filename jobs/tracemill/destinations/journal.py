"""The hidden folder through which publishers to one folder or bucket agree.

    0000000007.json         a claim: the release that its writer is about to publish
    0000000007.done         the claim's card is in place
    0000000007.<random>     a file on its way in, under that claim

Claims are numbered by create-only writes, and the highest one counts.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import msgspec

from tracemill.destinations.record import Record, decoded
from tracemill.store.place import Missing, Place

FOLDER = ".tracemill-publish"


class Claim(msgspec.Struct, frozen=True):
    record: Record
    spares: dict[str, bytes]  # fixed-name files that a late delete by an older publisher could hit


@dataclass(frozen=True)
class Entry:
    number: int
    kind: str

    @property
    def path(self) -> str:
        return f"{FOLDER}/{self.number:010}.{self.kind}"

    @property
    def is_staged(self) -> bool:
        return self.kind not in ("json", "done")


class Journal:
    def __init__(self, place: Place, where: str) -> None:
        self._place = place
        self._where = where

    def entries(self) -> list[Entry]:
        names = (path.removeprefix(f"{FOLDER}/").partition(".") for path in self._place.list(FOLDER))
        return [Entry(int(number), kind) for number, _, kind in names if number.isdecimal()]

    def latest(self) -> int:
        return max((entry.number for entry in self.entries() if entry.kind == "json"), default=0)

    def claims(self) -> dict[int, Claim]:
        while True:
            with suppress(Missing):  # it was swept after the listing, so there is a newer one
                return {entry.number: self._read(entry) for entry in self.entries() if entry.kind == "json"}

    def committed(self) -> Record | None:
        """The release whose card was last put in place."""
        while done := [entry.number for entry in self.entries() if entry.kind == "done"]:
            claims = self.claims()
            if max(done) in claims:
                return claims[max(done)].record
            if max(claims, default=0) < max(done):
                break
        return None

    def add(self, number: int, claim: Claim) -> bool:
        return self._place.create(Entry(number, "json").path, msgspec.json.encode(claim))

    def stage(self, number: int, content: bytes | Path) -> str:
        path = Entry(number, uuid4().hex).path
        self._place.put(path, content)
        return path

    def fence(self, number: int) -> None:
        """Takes away what older publishers have staged, so that they cannot move it into place."""
        self._place.delete([each.path for each in self.entries() if each.is_staged and each.number < number])

    def commit(self, number: int) -> None:
        self._place.put(Entry(number, "done").path, b"")

    def sweep(self) -> None:
        """Once the latest claim is committed, removes all else but the claims of files still to delete."""
        claims = self.claims()
        latest, entries = max(claims, default=0), self.entries()
        if Entry(latest, "done") not in entries:
            return
        others = self._place.list().keys() - claims[latest].record.files.keys()
        needed = {latest} | {number for number, claim in claims.items() if others & claim.record.files.keys()}
        spent = [each for each in entries if each.is_staged or each.number not in needed]
        self._place.delete([each.path for each in spent if each.number <= latest])
        self._place.tidy(FOLDER)

    def _read(self, entry: Entry) -> Claim:
        return decoded(self._place.get(entry.path), Claim, f"{self._where}/{entry.path}")
