"""The verifiers, by the manifest's name for each."""

from tracemill.verifiers.base import Verifier
from tracemill.verifiers.choice import Choice
from tracemill.verifiers.exact import Exact
from tracemill.verifiers.math import Math

__all__ = ["VERIFIERS", "Verifier"]

VERIFIERS: dict[str, type[Verifier]] = {
    "math": Math,
    "choice": Choice,
    "exact": Exact,
}
