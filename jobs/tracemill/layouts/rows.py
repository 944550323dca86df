from collections.abc import Iterator

from tracemill.core.structured import parse_answer
from tracemill.layouts.base import Draft, Group, Layout


class Rows(Layout):
    carries_source = True
    indexes_ids = True
    summary = "One row for each kept rollout, or for each item of the list in it."

    def drafts(self, group: Group) -> Iterator[Draft]:
        for pick in group.kept:
            fields = parse_answer(pick.reply.answer) if self.structured else {}
            if self.explode is None:
                yield Draft(fields, [pick])
                continue
            for index, item in enumerate(fields.pop(self.explode, None) or []):
                yield Draft(
                    fields | (item if isinstance(item, dict) else {self.explode: item}), [pick], index
                )
