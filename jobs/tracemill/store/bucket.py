"""Objects below a prefix in S3, Google Cloud Storage or Azure Blob Storage."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.exceptions import AlreadyExistsError
from obstore.store import from_url
from tenacity import (
    Retrying,
    retry_if_exception_message,
    stop_after_attempt,
    stop_after_delay,
    wait_exponential,
)

# Long enough for a storage server to restart; obstore backs off between tries.
RETRIES: Any = {"max_retries": 20, "retry_timeout": timedelta(seconds=90)}
_CLIENT: Any = {
    "allow_http": True,  # matters only where the user's endpoint says http://
    "timeout": "6h",  # the default, 30 s for a whole transfer, fails large files on slow links
    "read_timeout": "60s",
}
# After refusing a conditional write, MinIO drops the next one on the same connection.
_NO_REUSE = {"pool_max_idle_per_host": "0"}
_PARTS_AT_ONCE = 4  # of 5 MB each, which must arrive within the read timeout: 3 Mbit/s is enough
_BROKEN_WRITE = r".*Error performing PUT (?!\S+/latest/api/token).*error sending request"
_PROBE = ".tracemill-probe"


class Bucket:
    def __init__(self, uri: str) -> None:
        # Only the bucket is read as a URL. In the prefix, #, ? and % are plain characters.
        scheme, _, rest = uri.partition("://")
        name, *parts = rest.split("/")
        self._prefix = "".join(f"{part}/" for part in parts if part)
        url = f"{scheme}://{name}"
        self._store = from_url(url, retry_config=RETRIES, client_options=_CLIENT)
        self._creator = from_url(url, retry_config=RETRIES, client_options=_CLIENT | _NO_REUSE)

    def read(self, path: str) -> Iterator[bytes]:
        return map(bytes, self._store.get(self._prefix + path).stream())

    def size(self, path: str) -> int:
        return self._store.head(self._prefix + path)["size"]

    def put(self, path: str, content: bytes | Path) -> None:
        self._store.put(self._prefix + path, content, max_concurrency=_PARTS_AT_ONCE)

    def create(self, path: str, content: bytes) -> bool:
        # obstore gives up on a conditional write whose connection broke, as it may have gone through.
        # If it did, the next try says so, and callers then read what is there.
        retrying = Retrying(
            retry=retry_if_exception_message(match=_BROKEN_WRITE),
            stop=stop_after_attempt(RETRIES["max_retries"] + 1) | stop_after_delay(RETRIES["retry_timeout"]),
            wait=wait_exponential(0.1, max=10),
            reraise=True,
        )
        with suppress(AlreadyExistsError):
            retrying(self._creator.put, self._prefix + path, content, mode="create")
            return True
        return False

    def list(self, folder: str) -> Iterator[tuple[str, int]]:
        for batch in self._store.list(self._prefix + folder or None, chunk_size=1000):
            for item in batch:
                # A console's "create folder" leaves an empty object that is named like the prefix.
                if item["path"].startswith(self._prefix) and item["path"] != self._prefix + folder:
                    yield item["path"].removeprefix(self._prefix), item["size"]

    def delete(self, path: str) -> None:
        self._store.delete(self._prefix + path)

    def move(self, path: str, target: str) -> None:
        self._store.rename(self._prefix + path, self._prefix + target)

    def check_writable(self) -> None:
        self.create(_PROBE, b"")
        with suppress(FileNotFoundError):  # another run's check came between
            self.delete(_PROBE)

    def tidy(self, folder: str) -> None:
        """A bucket has neither folders nor half-written objects."""
