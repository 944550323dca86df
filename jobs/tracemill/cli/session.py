"""What surrounds every command that touches storage."""

import errno
import gc
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from tracemill.core.errors import Interrupted, TemporaryError


@contextmanager
def session(*, json_logs: bool = False) -> Iterator[None]:
    from tracemill.core.logs import configure_logs

    configure_logs(as_json=json_logs)
    # Rows come and go by the thousand, and hold no cycles for the collector to find.
    gc.set_threshold(50_000)
    try:
        yield
    except KeyboardInterrupt:
        raise Interrupted("interrupted; what had arrived is stored, and running again resumes") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        place = error.filename or f"{tempfile.gettempdir()} (TMPDIR)"
        raise TemporaryError(f"there is no room left in {place}; make some and run again") from None
