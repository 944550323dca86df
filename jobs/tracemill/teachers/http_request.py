"""Builds the body of a chat completion request."""

import base64
from typing import Any

import msgspec
from pydantic.alias_generators import to_camel

from tracemill.teachers.base import Asking, Question
from tracemill.teachers.prompts import chat_messages, schema_request
from tracemill.teachers.providers import Provider

# A whole reply costs far less CPU than a stream, but shows no sign of life until it ends.
_MOST_TOKENS_UNSTREAMED = 2048
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}


class Requests:
    def __init__(self, asking: Asking, provider: Provider, field: str, tokens_per_event: int | None) -> None:
        self._stream = _STREAM | ({"stream_interval": tokens_per_event} if tokens_per_event else {})
        self.streams = asking.sampling.get("max_tokens", float("inf")) > _MOST_TOKENS_UNSTREAMED
        self.sends_seed = "seed" not in provider.unsupported
        self._ending = "" if provider.holds_to_schema else schema_request(asking.schema)
        self._settings: dict[str, Any] = {}
        self._fields: dict[str, str] = {}

        self._add(f"{field}.model", {"model": asking.model})
        if asking.thinking is not None:
            self._add(f"{field}.thinking", dict(provider.thinking[asking.thinking]))
        for name, value in asking.sampling.items():
            sent_as = provider.cap_name if name == "max_tokens" else name
            self._add(f"{field}.sampling.{to_camel(name)}", {sent_as: value})
        if asking.schema is not None and provider.holds_to_schema:
            schema = {"name": "reply", "schema": asking.schema, "strict": _is_closed(asking.schema)}
            self._add("prompt.schema", {"response_format": {"type": "json_schema", "json_schema": schema}})

    def body(self, question: Question) -> bytes:
        images = [_image_part(*image) for image in question.images]
        body = {**self._settings, "messages": chat_messages(question, self._ending, images)}
        if question.seed is not None and self.sends_seed:
            body["seed"] = question.seed
        if self.is_streamed(question):
            body |= self._stream
        return msgspec.json.encode(body)

    def is_streamed(self, question: Question) -> bool:
        return self.streams or question.watch is not None

    def field_of(self, param: str) -> str | None:
        """The manifest's field behind the parameter that a server complains of."""
        return self._fields.get(param.removeprefix("body.").partition(".")[0])

    def _add(self, field: str, settings: dict[str, Any]) -> None:
        self._settings |= settings
        self._fields |= dict.fromkeys(settings, field)


def _image_part(mime_type: str, content: bytes) -> dict[str, Any]:
    url = f"data:{mime_type};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _is_closed(node: Any) -> bool:
    """Whether every object requires all of its properties and allows no other, as `strict` demands."""
    if isinstance(node, list):
        return all(map(_is_closed, node))
    if not isinstance(node, dict):
        return True
    if node.get("type") == "object" or "properties" in node:
        optional = set(node.get("properties", ())) - set(node.get("required", ()))
        if optional or node.get("additionalProperties") is not False:
            return False
    return all(map(_is_closed, node.values()))
