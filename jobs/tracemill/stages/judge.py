"""Gives each rollout one verdict: kept, failed, or dropped by the first rule that it breaks."""

from tracemill.core.errors import TemporaryError
from tracemill.core.records import BUDGET, CUT, WITHHELD, Rollout, Verdict
from tracemill.core.structured import schema_check
from tracemill.rules import Rule, Trace
from tracemill.rules.agreement import Agreement
from tracemill.spec.dataset import Spec
from tracemill.stages.ledger import Entry, Ledger

_NO_ANSWER = "the reply has no answer; a `finished` rule would count it as dropped"
_UNFIT = "the answer does not fit prompt.schema; a `matchesSchema` rule would count it as dropped"


class Judge:
    def __init__(self, spec: Spec, ledger: Ledger) -> None:
        self._ledger = ledger
        self._rules = [(item.name, item.rule, item.parts, item.observe) for item in spec.filters]
        self._cutter = spec.cutter.name if spec.cutter else None
        self._fits = schema_check(spec.prompt.reply_schema) if spec.prompt.reply_schema else None

    def verdict(self, entry: Entry, number: int) -> Verdict:
        prompt, rollout = entry.prompt, entry.rollouts.get(number)
        verdict = Verdict(prompt.digest, prompt.copy, self._ledger.teacher.name, number, "dropped")
        verdict.scores = [prompt.scores.get(rule[0]) for rule in self._rules]
        if prompt.error:
            verdict.status, verdict.error = "failed", prompt.error
        elif rollout and not rollout.error:
            self._judge(verdict, entry, rollout)
        elif rule := prompt.dropped_by or (None if rollout else self._why_undrawn(entry)):
            verdict.rule = rule
        elif rollout:
            verdict.status, verdict.draw = "failed", rollout.draw
            verdict.error = WITHHELD if prompt.restricted else rollout.error
        return verdict

    def _why_undrawn(self, entry: Entry) -> str:
        teacher = self._ledger.teacher
        if rule := self._ledger.stopped_by(entry) or (teacher.budget and BUDGET):
            return rule
        raise TemporaryError(f"some of {teacher.name}'s rollouts are not drawn yet; run again to draw them")

    def _is_undecided(self, rule: Rule, entry: Entry, correct: float) -> bool:
        """Whether the rollouts that a budget left undrawn could have changed the rule's word."""
        missing = len(self._ledger.missing(entry))
        if not (missing and isinstance(rule, Agreement)) or self._ledger.stopped_by(entry):
            return False
        rejected = not rule.draws_to_reject(entry.outcomes.values(), self._ledger.teacher.rollouts)
        return not rejected and not (rule.passes(correct) and rule.passes(correct + missing))

    def _judge(self, verdict: Verdict, entry: Entry, rollout: Rollout) -> None:
        verdict.draw, verdict.finish = rollout.draw, rollout.finish
        verdict.prompt_tokens, verdict.completion_tokens = rollout.prompt_tokens, rollout.completion_tokens
        verdict.outcome = entry.outcomes.get(rollout.number)
        trace = Trace(entry.prompt, rollout, self._ledger.reply(rollout), verdict.outcome)
        if entry.outcomes:
            trace.correct_rollouts = sum(outcome == "correct" for outcome in entry.outcomes.values())
        if self._fits:
            trace.fits_schema = self._fits(trace.reply.answer)

        # A saving's rule comes first, so that the counts do not depend on what happens to be stored.
        verdict.rule = entry.prompt.dropped_by or (self._cutter if rollout.finish == CUT else None)
        for index, (name, rule, parts, observe) in enumerate(self._rules):
            score = rule.score(trace, parts)
            if score is None:
                continue
            early = verdict.scores[index]
            verdict.scores[index] = score = (
                float(score) if early is None else rule.worst((early, float(score)))
            )
            if verdict.rule or observe:
                continue
            if self._ledger.teacher.budget and self._is_undecided(rule, entry, score):
                verdict.rule = BUDGET
            elif not rule.passes(score):
                verdict.rule = name
        if not verdict.rule:
            verdict.error = (
                _NO_ANSWER if not trace.reply.answer.strip() else None if trace.fits_schema else _UNFIT
            )
            verdict.status = "failed" if verdict.error else "kept"
