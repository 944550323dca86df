"""What every stage starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tracemill.core.uris import absolute
from tracemill.destinations.base import Destination, Published
from tracemill.destinations.open import open_destination
from tracemill.spec.dataset import Spec, TraceDataset
from tracemill.store.storage import Storage


@dataclass(frozen=True)
class Run:
    dataset: TraceDataset
    folder: Path  # where relative paths start
    upstreams: Mapping[str, Published] = field(default_factory=dict)
    read_only: bool = False

    @property
    def spec(self) -> Spec:
        return self.dataset.spec

    @property
    def storage_uri(self) -> str:
        return absolute(self.spec.storage.uri or f".tracemill/{self.dataset.name}", self.folder).rstrip("/")

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.storage_uri, read_only=self.read_only)

    @property
    def public_uri(self) -> str:
        if self.spec.limit:
            return f"{self.storage_uri}/sample"
        return absolute(self.spec.publish.uri or f"{self.storage_uri}/dataset", self.folder)

    @property
    def restricted_uri(self) -> str | None:
        uri = self.spec.publish.restricted_uri
        return uri and (f"{self.storage_uri}/sample-restricted" if self.spec.limit else absolute(uri, self.folder))

    def public_destination(self) -> Destination:
        publish = self.spec.publish
        token = None if self.spec.limit else publish.token
        return open_destination(
            self.public_uri, name=self.dataset.name, field="publish.uri", token=token, private=publish.private
        )

    def restricted_destination(self) -> Destination | None:
        uri = self.restricted_uri
        return open_destination(uri, name=self.dataset.name, field="publish.restrictedUri") if uri else None
