"""What every stage starts from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from tracemill.core.errors import ManifestError
from tracemill.core.uris import absolute, lies_in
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
        return absolute(self.dataset.storage_uri, self.folder).rstrip("/")

    @cached_property
    def storage(self) -> Storage:
        return Storage(self.storage_uri, read_only=self.read_only)

    @property
    def public_uri(self) -> str:
        if self.spec.limit:
            return f"{self.storage_uri}/sample/{self.dataset.name}"  # datasets may share a storage
        return absolute(self.spec.publish.uri or f"{self.storage_uri}/dataset", self.folder)

    @property
    def restricted_uri(self) -> str | None:
        uri = self.spec.publish.restricted_uri
        if uri and self.spec.limit:
            return f"{self.storage_uri}/sample-restricted/{self.dataset.name}"
        return uri and absolute(uri, self.folder)

    def published(self, version: str) -> Published:
        """What a `datasetRef` reads."""
        return Published(
            uri=self.public_uri, version=version, token=None if self.spec.limit else self.spec.publish.token
        )

    def public_destination(self) -> Destination:
        publish = self.spec.publish
        token = None if self.spec.limit else publish.token
        return open_destination(
            self.public_uri, name=self.dataset.name, field="publish.uri", token=token, private=publish.private
        )

    def restricted_destination(self) -> Destination | None:
        uri = self.restricted_uri
        return open_destination(uri, name=self.dataset.name, field="publish.restrictedUri") if uri else None

    def ticket(self) -> int:
        """This run's rank among publishers. Refuses destinations that it may not publish to."""
        for name, uri in (("storage.uri", self.storage_uri), ("publish.restrictedUri", self.restricted_uri)):
            if uri and lies_in(uri, self.public_uri):
                raise ManifestError(f"{name} lies inside publish.uri, where it would be public")
        destinations = [self.public_destination(), self.restricted_destination()]
        return max(destination.ticket() for destination in destinations if destination)
