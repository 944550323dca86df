"""Loads and checks the images that a row holds or points at."""

import base64
import binascii
import io
import posixpath
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tracemill.core import limits
from tracemill.core.errors import RowError
from tracemill.core.records import Blob
from tracemill.core.uris import BUCKET_SCHEMES, is_local
from tracemill.sources.values import Cleaner
from tracemill.store.place import Missing, Place

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_TOO_LARGE = f"the image is over {limits.IMAGE_BYTES:,} bytes"


class Images:
    """A row's path or URI may lead only below its own file's folder, or below one that the manifest lists."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders = folders
        self._place = cache(lambda uri: Place(uri, "prompt.images"))

    def load(self, value: Any, file: str, cleaner: Cleaner) -> Blob:
        content, path = (value.get("bytes"), value.get("path")) if isinstance(value, dict) else (value, value)
        if not isinstance(path, str):
            path = None
        if path and path.startswith("data:"):
            content, path = _from_data_url(path), None
        elif not isinstance(content, bytes):
            if not path:
                raise RowError("the image is missing")
            content = self._read(path, file)
        return cleaner.set_aside(content, _checked_type(content), path)

    def _read(self, path: str, file: str) -> bytes:
        home = file.rpartition("/")[0]
        try:
            target = _plain(posixpath.join(home, path.replace("\\", "/")) if is_local(path) else path)
            for folder in map(_plain, [home, *self._folders]):
                readable = is_local(folder) or folder.partition("://")[0] in BUCKET_SCHEMES
                if readable and target.startswith(f"{folder}/"):
                    return self._get(folder, target.removeprefix(f"{folder}/"))
        except (Missing, OSError, ValueError):
            raise RowError("the image's file is missing") from None
        raise RowError("the image lies outside the source's folder and prompt.imageFolders")

    def _get(self, folder: str, name: str) -> bytes:
        local = Path(folder, name) if is_local(folder) else None
        if (local and not local.is_file()) or not name.isprintable():
            raise FileNotFoundError
        if (local.stat().st_size if local else self._place(folder).size(name)) > limits.IMAGE_BYTES:
            raise RowError(_TOO_LARGE)
        return local.read_bytes() if local else self._place(folder).get(name)


def _plain(uri: str) -> str:
    """Without `..` and links."""
    if is_local(uri):
        return str(Path(uri).resolve())
    scheme, _, rest = uri.partition("://")
    return f"{scheme}://{posixpath.normpath(rest)}"


def _from_data_url(url: str) -> bytes:
    try:
        return base64.b64decode(url.partition(",")[2])
    except (binascii.Error, ValueError):
        raise RowError("the image is corrupt") from None


def _checked_type(content: bytes) -> str:
    from PIL import Image

    if len(content) > limits.IMAGE_BYTES:
        raise RowError(_TOO_LARGE)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > limits.IMAGE_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (1, 1))  # a JPEG is then read to its end at an eighth of the cost
            image.load()
            # A phone's JPEG with a second picture inside is still a JPEG.
            return "image/jpeg" if image.format == "MPO" else Image.MIME[image.format or ""]
    except Image.DecompressionBombError:
        raise RowError(f"the image is over {limits.IMAGE_PIXELS:,} pixels") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise RowError(f"the image is corrupt, or is not one of {', '.join(_FORMATS)}") from None
