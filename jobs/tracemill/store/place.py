"""A folder or bucket prefix. Every read and write of an object goes through here."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from obstore import exceptions
from obstore.store import LocalStore, ObjectStore, from_url

from tracemill.core.errors import ManifestError, TemporaryError
from tracemill.core.text import one_line
from tracemill.core.uris import is_local

# Long enough for a storage server to restart; obstore backs off between tries.
_RETRIES: Any = {"max_retries": 20, "retry_timeout": timedelta(seconds=90)}
# After refusing a conditional write, MinIO drops the next one on the same connection.
_NO_REUSE: Any = {"pool_max_idle_per_host": "0"}
_PROBE = ".tracemill-probe"


class Missing(ManifestError):
    """There is no such object."""


class Place:
    """Writes are atomic. Credentials come from the environment, as for the clouds' own tools."""

    def __init__(self, uri: str, field: str = "storage.uri") -> None:
        self.uri = uri.rstrip("/") or "/"
        self._field = field
        self._prefix = ""
        with self._errors(""):
            if is_local(uri):
                # Rooted at the top, so that only a write creates the folder.
                folder = Path(uri).resolve()
                self._prefix = "".join(f"{part}/" for part in folder.parts[1:])
                self._store: ObjectStore = LocalStore(folder.anchor)
                self._creator = self._store
            else:
                self._store = from_url(self.uri, retry_config=_RETRIES)
                self._creator = from_url(self.uri, retry_config=_RETRIES, client_options=_NO_REUSE)

    def __reduce__(self) -> tuple[type["Place"], tuple[str, str]]:
        return Place, (self.uri, self._field)

    def get(self, path: str) -> bytes:
        with self._errors(path):
            return self._store.get(self._prefix + path).bytes().to_bytes()

    def find(self, path: str) -> bytes | None:
        with suppress(Missing):
            return self.get(path)
        return None

    def size(self, path: str) -> int:
        with self._errors(path):
            return self._store.head(self._prefix + path)["size"]

    def download(self, path: str, target: Path) -> None:
        with self._errors(path), target.open("wb") as file:
            file.writelines(self._store.get(self._prefix + path).stream())

    def put(self, path: str, content: bytes | Path) -> None:
        with self._errors(path):
            self._store.put(self._prefix + path, content)

    def create(self, path: str, content: bytes) -> bool:
        """Writes only if there is no such object yet, and says whether it did."""
        with self._errors(path), suppress(exceptions.AlreadyExistsError):
            self._creator.put(self._prefix + path, content, mode="create")
            return True
        return False

    def list(self, folder: str = "") -> dict[str, int]:
        """The size of every object below a folder, by its path from this place, in order."""
        with self._errors(folder):
            batches = self._store.list(self._prefix + folder or None, chunk_size=1000)
            found = {
                item["path"].removeprefix(self._prefix): item["size"] for batch in batches for item in batch
            }
        return dict(sorted(found.items()))

    def delete(self, paths: Sequence[str]) -> None:
        for path in paths:
            with suppress(Missing), self._errors(path):
                self._store.delete(self._prefix + path)

    def move(self, path: str, target: str) -> None:
        """Replaces the target atomically. A bucket copies, up to 5 GB on S3, and then deletes."""
        with self._errors(path):
            self._store.rename(self._prefix + path, self._prefix + target)

    def sha256(self, path: str) -> str:
        hasher = hashlib.sha256()
        with self._errors(path):
            for chunk in self._store.get(self._prefix + path).stream():
                hasher.update(chunk)
        return hasher.hexdigest()

    def check_writable(self) -> None:
        """Tries a write, and leaves nothing behind."""
        if not is_local(self.uri):
            self.create(_PROBE, b"")
            self.delete([_PROBE])
            return
        folder = Path(self.uri)
        with self._errors(""):
            TemporaryFile(dir=next(each for each in (folder, *folder.parents) if each.exists())).close()

    def tidy(self, folder: str) -> None:
        """Removes a local folder's half-written files, which no listing shows, and then it, if empty."""
        if is_local(self.uri):
            with suppress(OSError):
                for path in Path(self.uri, folder).glob("*#[0-9]*"):
                    path.unlink()
                Path(self.uri, folder).rmdir()

    @contextmanager
    def _errors(self, path: str) -> Iterator[None]:
        where = f"{self._field}: {self.uri}/{path}".rstrip("/")
        try:
            yield
        except (FileNotFoundError, exceptions.NotFoundError):
            raise Missing(f"{where} does not exist") from None
        except (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError, PermissionError):
            raise ManifestError(f"{where}: access was refused; check the credentials") from None
        except (exceptions.InvalidPathError, exceptions.UnknownConfigurationKeyError, ValueError) as error:
            raise ManifestError(f"{where}: {_cause(error)}") from None
        except (exceptions.BaseError, OSError) as error:
            # obstore has no type for a refused listing or a read-only folder, only these words.
            lasting = any(sign in str(error) for sign in _LASTING)
            raise (ManifestError if lasting else TemporaryError)(f"{where}: {_cause(error)}") from None


_LASTING = (
    *("400 Bad Request", "401 Unauthorized", "403 Forbidden", "404 Not Found", "BadScheme"),
    *("Permission denied", "Read-only file system", "Not a directory", "File exists"),
)


def _cause(error: Exception) -> str:
    # The rest is a debug dump, and a server's XML may echo the access key's id.
    return one_line(str(error).partition("\n\nDebug source")[0].partition("<?xml")[0])
