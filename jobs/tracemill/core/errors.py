"""Errors, sorted by what should happen next. A message is one line that a user can act on."""


class TracemillError(Exception):
    """Shown without a traceback."""

    exit_code = 1


class RowError(TracemillError):
    """One row cannot be used. It is recorded as failed and the run goes on."""


class ManifestError(TracemillError):
    """Needs a person: trying again would fail in the same way."""

    exit_code = 2


class GateError(TracemillError):
    """A gate stopped the run. What was drawn stays in storage."""

    exit_code = 3


class TemporaryError(TracemillError):
    """An outage outlasted the retries. Running again resumes."""

    exit_code = 75  # EX_TEMPFAIL


class Interrupted(TracemillError):
    """A signal ended the stage, after it stored what had arrived."""

    exit_code = 143
