"""Where servers that speak OpenAI's protocol differ."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

ProviderName = Literal["vllm", "vllm-tpu", "openai", "anthropic", "xai", "gemini"]


@dataclass(frozen=True)
class Provider:
    title: str
    # What to send for each value of `thinking` that it can honour. A hosted model keeps its
    # reasoning to itself, so with `true` every answer would read as unfinished thinking.
    thinking: Mapping[bool, Mapping[str, Any]]
    unsupported: frozenset[str] = frozenset()
    host: str | None = None
    concurrency: int = 16
    cap_name: str = "max_tokens"
    holds_to_schema: bool = True
    max_temperature: float = 2  # a higher one is lowered without a word


_EIGHT_REPLICAS = 8 * 256
_VLLM_ONLY = frozenset({"top_k", "min_p", "repetition_penalty"})
_PENALTIES = frozenset({"presence_penalty", "frequency_penalty"})
_BY_TEMPLATE = {on: {"chat_template_kwargs": {"enable_thinking": on}} for on in (True, False)}
_BY_EFFORT = {False: {"reasoning_effort": "none"}}

PROVIDERS: dict[str, Provider] = {
    "vllm": Provider("an OpenAI-compatible server", _BY_TEMPLATE, concurrency=_EIGHT_REPLICAS),
    "vllm-tpu": Provider(
        "vLLM on TPU",
        _BY_TEMPLATE,
        _PENALTIES | {"repetition_penalty", "min_p", "seed"},
        concurrency=_EIGHT_REPLICAS,
    ),
    "openai": Provider(
        "the OpenAI API", _BY_EFFORT, _VLLM_ONLY, host="api.openai.com", cap_name="max_completion_tokens"
    ),
    "anthropic": Provider(
        "the Anthropic API",
        {False: {"thinking": {"type": "disabled"}}},
        _VLLM_ONLY | _PENALTIES | {"seed", "reasoning_effort"},
        host="api.anthropic.com",
        holds_to_schema=False,
        max_temperature=1,
    ),
    "xai": Provider("the xAI API", _BY_EFFORT, _VLLM_ONLY | _PENALTIES | {"stop"}, host="api.x.ai"),
    "gemini": Provider(
        "the Gemini API",
        _BY_EFFORT,
        _VLLM_ONLY | {"seed", "frequency_penalty"},
        host="generativelanguage.googleapis.com",
    ),
}


def provider_at(host: str | None) -> str:
    """A host's provider. Regional hosts, such as `eu.api.openai.com`, count too."""
    for name, provider in PROVIDERS.items():
        if provider.host and f".{host}".endswith(f".{provider.host}"):
            return name
    return "vllm"
