"""One dataset's storage. docs/architecture.md shows the layout."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from tracemill.core.errors import ManifestError
from tracemill.core.hashing import digest, digest_bytes
from tracemill.core.records import Prompt, Verdict
from tracemill.store.markers import Claim, PromptSet, RunRecord, Shard, VerdictSet
from tracemill.store.packing import pack, unpack_prompt
from tracemill.store.place import Missing, Place
from tracemill.store.spans import Span
from tracemill.store.tables import PROMPTS, VERDICTS, Damaged, PackedPrompt

FORMAT = 1

Marker = TypeVar("Marker")


class _Format(msgspec.Struct):
    format: int


class _Unchanged(Place):
    """Discards every write, for a look at what a run would do."""

    def put(self, path: str, content: bytes | Path) -> None:
        pass

    def create(self, path: str, content: bytes) -> bool:
        return True


class Storage:
    def __init__(self, uri: str, *, read_only: bool = False) -> None:
        self.place = _Unchanged(uri) if read_only else Place(uri)
        found = self._once("tracemill.json", _Format, lambda: _Format(FORMAT))
        if found.format > FORMAT:
            raise ManifestError(
                f"storage.uri: {uri} has format {found.format}, "
                f"and this tracemill reads up to {FORMAT}; upgrade it"
            )

    def pin(self, identity: list[str | None], resolve: Callable[[], str]) -> str:
        """The revision that was resolved on first use."""
        return self._once(f"pins/{digest(identity)}.json", str, resolve)

    def retry_round(self) -> int:
        """How often failed rollouts were ordered to be drawn again."""
        return len(self.place.list("retries"))

    def order_retry(self, token: str) -> None:
        self.place.create(f"retries/{digest(token)}.json", b"{}")

    def blob_digests(self) -> set[str]:
        return {path.removeprefix("blobs/") for path in self.place.list("blobs")}

    def put_blob(self, name: str, content: bytes) -> None:
        self.place.put(f"blobs/{name}", content)

    def blob(self, name: str) -> bytes:
        content = self.place.get(f"blobs/{name}")
        if digest_bytes(content) != name:
            raise ManifestError(f"{self.place.uri}/blobs/{name} is damaged; delete it and run again")
        return content

    def put_prompts(self, span: Span, prompts: Sequence[Prompt]) -> Shard:
        return self._put_shard(
            "prompts", span, PROMPTS.encode([PackedPrompt(p.digest, pack(p)) for p in prompts])
        )

    def prompts(self, shard: Shard) -> list[Prompt]:
        packed = PROMPTS.decode(self.place.get(shard.path), f"{self.place.uri}/{shard.path}")
        return [unpack_prompt(item.record) for item in packed]

    def put_verdicts(self, span: Span, verdicts: Sequence[Verdict]) -> Shard:
        return self._put_shard("verdicts", span, VERDICTS.encode(verdicts))

    def verdicts(self, shard: Shard) -> list[Verdict]:
        return VERDICTS.decode(self.place.get(shard.path), f"{self.place.uri}/{shard.path}")

    def mark_prepared(self, prompt_set: PromptSet) -> str:
        content = msgspec.json.encode(prompt_set)
        self.place.put(f"prepared/{digest_bytes(content)}.json", content)
        return digest_bytes(content)

    def prepared(self, name: str) -> PromptSet:
        return self._marker(f"prepared/{name}.json", PromptSet)

    def filtered(self, name: str) -> VerdictSet:
        return self._marker(f"filtered/{name}.json", VerdictSet)

    def filtered_once(self, name: str, make: Callable[[], VerdictSet]) -> VerdictSet:
        path = f"filtered/{name}.json"
        with suppress(Missing):
            with suppress(Damaged):
                found, sizes = self.filtered(name), self.place.list("verdicts")
                if all(sizes.get(shard.path) == shard.size for shard in found.shards):
                    return found
            self.place.delete([path])  # part of it is gone or cut off, and can be worked out again
        return self._once(path, VerdictSet, make)

    def claim(self, dataset: str, claim: Claim) -> None:
        self.place.put(f"claims/{dataset}.json", msgspec.json.encode(claim))

    def claims(self) -> list[Claim]:
        return [self._marker(path, Claim) for path in self.place.list("claims") if path.endswith(".json")]

    def record_run(self, dataset: str, ticket: int, record: RunRecord) -> None:
        self.place.put(f"runs/{dataset}/{ticket:020}.json", msgspec.json.encode(record))

    def latest_runs(self) -> dict[str, tuple[str, RunRecord]]:
        """The path and content of each dataset's last record, by the dataset's name."""
        latest = {path.split("/")[1]: path for path in self.place.list("runs") if path.endswith(".json")}
        return {name: (path, self.run_record(path)) for name, path in latest.items()}

    def run_record(self, path: str) -> RunRecord:
        return self._marker(path, RunRecord)

    @functools.cached_property
    def _stored_prompts(self) -> dict[str, int]:
        return self.place.list("prompts")

    def _put_shard(self, folder: str, span: Span, content: bytes) -> Shard:
        # Named for its content, so two writers can only agree.
        path = f"{folder}/{digest_bytes(content)}.parquet"
        if folder != "prompts" or self._stored_prompts.get(path) != len(content):
            self.place.put(path, content)
        return Shard(span, path, len(content))

    def _once(self, path: str, kind: type[Marker], make: Callable[[], Marker]) -> Marker:
        """What is stored at the path. If nothing is, the first writer's value."""
        if self.place.find(path) is None:
            made = make()
            if self.place.create(path, msgspec.json.encode(made)):
                return made
        return self._marker(path, kind)

    def _marker(self, path: str, kind: type[Marker]) -> Marker:
        try:
            return msgspec.json.decode(self.place.get(path), type=kind)
        except msgspec.DecodeError:
            raise Damaged(
                f"{self.place.uri}/{path} is damaged; restore it, or delete it and run again"
            ) from None
