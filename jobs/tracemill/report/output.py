"""Writes a file whole or not at all, and never over one that is someone else's."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tracemill.core.errors import ManifestError


@contextmanager
def replacing(path: Path, command: str, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Gives a draft to write, which becomes `path` at the end. It refuses before any work is done."""
    try:
        if path.exists() and not (path.is_file() and (not path.stat().st_size or is_ours(path))):
            kind = "is a folder" if path.is_dir() else f"exists, and `tracemill {command}` did not write it"
            raise ManifestError(f"--output: {path} {kind}; name another file")
        target = path.resolve()
        draft = target.with_name(f".tracemill-partial-{uuid.uuid4().hex}")
        draft.touch()
    except OSError as error:
        cause = "its folder does not exist" if isinstance(error, FileNotFoundError) else error.strerror
        raise ManifestError(f"--output: {path} cannot be written: {cause}") from None
    try:
        yield draft
        draft.replace(target)
    except OSError as error:
        error.filename = error.filename or str(path)  # so that a full disk is named
        raise
    finally:
        with suppress(FileNotFoundError):
            draft.unlink()
