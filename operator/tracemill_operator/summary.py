"""Sums up the steps as a phase, conditions and two percentages."""

from typing import Literal

from tracemill_operator import names
from tracemill_operator.observed import Observed
from tracemill_operator.status import Condition, Phase, Plan, Problem, Status

SUSPENDED = Problem(reason="Suspended", message="Unset spec.suspend to go on.", needs_person=False)

_PHASES: dict[names.Stage, Phase] = {
    "prepare": "Preparing",
    "generate": "Generating",
    "filter": "Filtering",
    "publish": "Publishing",
}
_TO_RETRY = f"To try again, edit the spec or give the annotation {names.RERUN_ANNOTATION} a new value."


def summarise(status: Status, obstacle: Problem | None, seen: Observed) -> None:
    status.phase, state = _standing(status, obstacle)
    status.observed_generation = seen.resource.generation
    status.progress = _progress(status, seen)
    if total := sum(tally.rollouts for tally in status.tallies):
        status.kept_share = f"{sum(tally.kept.rollouts for tally in status.tallies) / total:.1%}"

    def condition(kind: Literal["Ready", "Reconciling", "Stalled"], holds: bool) -> Condition:
        before = status.condition(kind)
        unchanged = before and status.holds(kind) == holds
        return Condition(
            type=kind,
            status="True" if holds else "False",
            reason=state.reason,
            message=state.message if holds or kind == "Ready" else "",
            observed_generation=seen.resource.generation,
            last_transition_time=before.last_transition_time if before and unchanged else seen.now,
        )

    status.conditions = [
        condition("Ready", status.phase == "Ready"),
        condition("Reconciling", status.phase not in ("Ready", "Suspended") and not state.needs_person),
        condition("Stalled", state.needs_person),
    ]


def _standing(status: Status, obstacle: Problem | None) -> tuple[Phase, Problem]:
    if obstacle is SUSPENDED:
        return "Suspended", obstacle
    if obstacle:
        return "Failed" if obstacle.reason == "InvalidSpec" else "Waiting", obstacle
    for step in status.steps:
        if step.state == "Failed" and step.problem:
            message = f"Job {step.job} failed: {step.problem.message} {_TO_RETRY}"
            return "Failed", Problem(reason=step.problem.reason, message=message)
    if status.succeeded("publish") and (published := status.published):
        what = "a sample of " if published.limit else ""
        return "Ready", _fine("Published", f"Published {what}{published.rows:,} rows to {published.uri}.")
    phase = next(
        phase for stage, phase in _PHASES.items() if any(step.stage == stage for step in status.running)
    )
    troubles = [(step.problem, step) for step in status.running if step.problem]
    if troubles:
        problem, step = max(troubles, key=lambda trouble: trouble[0].needs_person)
        return phase, problem.model_copy(update={"message": f"Job {step.job}: {problem.message}"})
    return phase, _fine(phase, f"Running {', '.join(step.job for step in status.running)}.")


def _fine(reason: str, message: str) -> Problem:
    return Problem(reason=reason, message=message, needs_person=False)


def _progress(status: Status, seen: Observed) -> str | None:
    """In whole percent, so that a long run costs a hundred writes at most."""
    total = sum(plan.rollouts for plan in status.plans)
    if not (total and status.run):
        return None if status.run else status.progress
    percent = int(100 * (total - sum(_remaining(plan, status, seen) for plan in status.plans)) / total)
    before = seen.resource.status
    if before.progress and before.runs == status.runs and before.plans:
        percent = max(percent, int(before.progress.rstrip("%")))  # a pod that is restarting reports nothing
    return f"{percent}%"


def _remaining(plan: Plan, status: Status, seen: Observed) -> float:
    step = status.step("generate", plan.teacher)
    if step is None or step.state == "Succeeded":
        return 0
    job = seen.jobs.get(step.job)
    if job is None:
        return plan.to_draw
    reported = [seen.remaining[pod.uid] for pod in job.live_pods if pod.uid in seen.remaining]
    parts: int = job.spec.get("completions", 1)
    silent: int = max(0, parts - job.state.get("succeeded", 0) - len(reported))
    return min(plan.to_draw, sum(reported) + silent * plan.to_draw / parts)
