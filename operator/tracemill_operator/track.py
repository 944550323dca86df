"""Copies what the Jobs have done into the status. It reads no recipe, so an invalid edit cannot stop it."""

from tracemill.spec.orders import Filtered, Prepared, Released
from tracemill_operator import names
from tracemill_operator.diagnosis import diagnose, failure
from tracemill_operator.observed import Job, Observed, time_of
from tracemill_operator.status import Plan, Problem, Publication, Status, Step, Tally

_PODS_REMEMBERED = 16
_UID_CHARS = 8


def track(seen: Observed, stuck_seconds: int) -> Status:
    status = seen.resource.status.model_copy(deep=True)
    for step in status.running:
        job = seen.jobs.get(step.job)
        step.problem = None
        if job is None or job.deleted_at:
            continue
        if job.end:
            _note_end(status, step, job)
        elif finding := diagnose(job, seen, stuck_seconds):
            step.problem = finding.problem
            if finding.hopeless:
                step.problem.message += " The Job was stopped, to free its accelerator."
                step.state, step.finished_at = "Failed", seen.now
    _count_preemptions(status, seen)
    return status


def _note_end(status: Status, step: Step, job: Job) -> None:
    if job.condition("Failed"):
        step.problem = failure(job)
    elif step.stage != "generate":
        done = [pod for pod in job.pods if pod.phase == "Succeeded"]
        if not done:
            return  # its result went with its pod, so it runs again
        step.problem = _take_result(status, step, done[0].worker.ended.get("message", ""))
    step.state = "Failed" if step.problem else "Succeeded"
    step.finished_at = time_of(job.end or {}, "lastTransitionTime")


def _take_result(status: Status, step: Step, message: str) -> Problem | None:
    assert status.run, "only a generate Job outlives its run"
    if step.stage == "prepare" and (prepared := Prepared.decode(message)):
        status.run.prepared, status.prompts = message, prepared.prompts
        status.plans = [Plan(teacher=plan.name, **plan.model_dump()) for plan in prepared.teachers]
    elif step.stage == "filter" and (filtered := Filtered.decode(message)):
        status.run.filtered = filtered.id
        status.tallies = [Tally.model_validate(tally.model_dump()) for tally in filtered.tallies]
    elif step.stage == "publish" and (released := Released.decode(message)):
        if released.superseded:
            cause = f"a run that began later has published to {released.uri}, and was left alone."
            return Problem(reason="Superseded", message=cause)
        status.published = Publication(
            uri=released.uri,
            version=released.version,
            rows=released.rows,
            limit=status.run.limit,
            token=status.run.token,
        )
    else:
        advice = "Its image must hold the same version of tracemill as the operator."
        return Problem(reason="BadResult", message=f"its result cannot be read. {advice}")
    return None


def _count_preemptions(status: Status, seen: Observed) -> None:
    present = {pod.uid: pod.label(names.TEACHER_LABEL) for pod in seen.pods if pod.preempted}
    preempted = {
        uid[:_UID_CHARS]: teacher for uid, teacher in (present | dict(seen.preempted)).items() if teacher
    }
    known = status.preempted_pods
    for uid in sorted(preempted.keys() - known):
        known.append(uid)
        status.preemptions[preempted[uid]] = status.preemptions.get(preempted[uid], 0) + 1
    latest = known[-_PODS_REMEMBERED:]
    status.preempted_pods = [uid for uid in known if uid in preempted or uid in latest]
