"""Makes room for many sockets or pipes. The usual limit is 1024 open files, and 256 on macOS."""

import resource
from contextlib import suppress

from tracemill.core.logs import log

_SPARE_FILES = 128


def fitting_concurrency(concurrency: int, files_each: int = 1) -> int:
    """Raises this process's limit as far as needed and allowed. Returns how many tasks fit under it."""
    limit, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if limit == resource.RLIM_INFINITY:
        return concurrency
    # Several teachers may share this process, so each adds its own files.
    wanted = limit + concurrency * files_each
    if hard != resource.RLIM_INFINITY:
        wanted = min(wanted, hard)
    with suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        limit = wanted
    fitting = max(1, min(concurrency, (limit - _SPARE_FILES) // files_each))
    if fitting < concurrency:
        log.warning("the limit on open files lowers concurrency", concurrency=fitting)
    return fitting
