from collections.abc import Iterator

from tracemill.layouts.base import Draft, Group, Layout, conversation, images_of, said


class Messages(Layout):
    summary = (
        "One row for each kept rollout. `messages` ends with the teacher's turn. "
        "The system prompt is in `system`, so that you can put in your own."
    )

    def drafts(self, group: Group) -> Iterator[Draft]:
        prompt = group.prompt
        for pick in group.kept:
            own = {
                "messages": conversation(prompt) + said(pick),
                "system": prompt.system,
                "teacher": pick.model,
                "completion_tokens": pick.completion_tokens,
            }
            yield Draft(own | images_of(prompt), [pick])
