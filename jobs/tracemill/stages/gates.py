"""The conditions that stop a run."""

from collections.abc import Sequence

from tracemill.core.errors import GateError
from tracemill.spec.dataset import Gates
from tracemill.spec.orders import Count, Tally, TeacherPlan


def check_draws(gates: Gates, plans: Sequence[TeacherPlan]) -> None:
    draws = sum(plan.to_draw for plan in plans)
    if gates.max_draws is not None and draws > gates.max_draws:
        raise GateError(
            f"gates.maxDraws: this would draw {draws:,} rollouts, over the {gates.max_draws:,} allowed"
        )


def check_failures(gates: Gates, failed: int, rollouts: int, cause: str) -> None:
    if rollouts and failed / rollouts > gates.max_failed_share:
        raise GateError(
            f"gates.maxFailedShare: {failed:,} of {rollouts:,} rollouts failed, "
            f"over the {100 * gates.max_failed_share:g}% allowed; {cause}"
        )


def check_result(gates: Gates, tallies: Sequence[Tally]) -> None:
    total = Count.total(tally.total for tally in tallies).rollouts
    kept = sum(tally.kept.rollouts for tally in tallies)
    failed = sum(tally.failed.rollouts for tally in tallies)
    check_failures(gates, failed, total, "`tracemill dropped --failed` lists the causes")
    if not kept:
        raise GateError(f"none of the {total:,} rollouts was kept, so nothing is published")
    if gates.min_kept_share is not None and kept / total < gates.min_kept_share:
        raise GateError(
            f"gates.minKeptShare: {kept / total:.1%} of rollouts were kept, "
            f"under the {100 * gates.min_kept_share:g}% required"
        )
