"""Picks the kind of destination that a URI names."""

from tracemill.core.model import SecretRef
from tracemill.destinations.base import Destination
from tracemill.destinations.folder import FolderDestination
from tracemill.store.place import Place


def open_destination(
    uri: str, *, name: str, field: str, token: SecretRef | None = None, private: bool = True
) -> Destination:
    """`uri` is absolute, `name` is the dataset that owns the place, and errors name `field`."""
    return FolderDestination(Place(uri, field), name=name, field=field)
