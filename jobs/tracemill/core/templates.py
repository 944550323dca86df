"""The manifest's Jinja templates. They run in a sandbox, and row data is never itself rendered."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from typing import Annotated, Any, NoReturn

from jinja2 import StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic import AfterValidator

from tracemill.core import limits
from tracemill.core.errors import ManifestError, RowError
from tracemill.core.text import one_line

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))


class _Absent(StrictUndefined):
    """A column that this row lacks acts as null does: false in a test, an error when shown."""

    __slots__ = ()

    def __bool__(self) -> bool:  # type: ignore[override]
        return False

    def __eq__(self, other: object) -> bool:  # type: ignore[override]
        return other is None

    def __ne__(self, other: object) -> bool:  # type: ignore[override]
        return other is not None


def _too_large() -> NoReturn:
    raise OverflowError(f"its output is over {limits.TEMPLATE_OUTPUT_CHARS:,} characters")


def _timed(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


def _check_time() -> None:
    if time.monotonic() > _deadline.get():
        raise TimeoutError(f"it ran for over {limits.TEMPLATE_SECONDS} s")


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "**" and abs(right) * len(str(left)) > 4000:
            _too_large()
        for repeated, times in ((left, right), (right, left)):
            sized = isinstance(repeated, str | list | tuple) and isinstance(times, int)
            if sized and len(repeated) * times > limits.TEMPLATE_OUTPUT_CHARS:
                _too_large()
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _check_time()
        return super().call(context, function, *args, **kwargs)

    def getattr(self, obj: Any, attribute: str) -> Any:
        # In data, `row.items` means the field of that name, not the method of dict.
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


def _shown(value: object) -> object:
    if value is None:
        raise ValueError("it shows a null value")
    return value


_JINJA = _Sandbox(undefined=_Absent, finalize=_shown, optimized=False)
_JINJA.globals = {name: _JINJA.globals[name] for name in ("range", "dict", "namespace")}
_JINJA.filters["_timed"] = _timed
_JINJA.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "sort_keys": True}


def _path(node: nodes.Node) -> tuple[str, ...]:
    if isinstance(node, nodes.Getattr) and (start := _path(node.node)):
        return (*start, node.attr)
    return (node.name,) if isinstance(node, nodes.Name) else ()


class Template:
    """`names` holds every variable that it reads, `required` those that have no fallback, and
    `paths` what it reads with dots, such as `("reply", "answer")`."""

    def __init__(self, source: str) -> None:
        tree = _JINJA.parse(source)
        self.names = frozenset(meta.find_undeclared_variables(tree))
        guarded = {
            node.node.name
            for node in tree.find_all((nodes.Test, nodes.Filter))
            if isinstance(node, nodes.Test | nodes.Filter)
            and node.name in ("defined", "undefined", "default", "d")
            and isinstance(node.node, nodes.Name)
        }
        self.required = self.names - guarded
        self.paths = frozenset(filter(None, map(_path, tree.find_all(nodes.Getattr))))
        shown = tree.body[0].nodes if len(tree.body) == 1 and isinstance(tree.body[0], nodes.Output) else []
        self._only = shown[0].name if len(shown) == 1 and isinstance(shown[0], nodes.Name) else None
        self._literal = (
            shown[0].data if len(shown) == 1 and isinstance(shown[0], nodes.TemplateData) else None
        )
        for loop in tree.find_all(nodes.For):
            loop.iter = nodes.Filter(loop.iter, "_timed", [], [], None, None, lineno=loop.lineno)
        self._compiled = _JINJA.from_string(tree.set_environment(_JINJA))  # type: ignore[arg-type]

    def render(self, values: Mapping[str, Any], field: str) -> str:
        """Raises RowError, whose message may quote the row."""
        if self._literal is not None:
            return self._literal
        if self._only and isinstance(text := values.get(self._only), str):
            return text
        _deadline.set(time.monotonic() + limits.TEMPLATE_SECONDS)
        pieces, size = [], 0
        try:
            for piece in self._compiled.generate(values):
                pieces.append(piece)
                size += len(piece)
                if size > limits.TEMPLATE_OUTPUT_CHARS:
                    _too_large()
        except (TimeoutError, OverflowError, MemoryError) as error:
            raise ManifestError(f"{field}: {error or 'it ran out of memory'}") from None
        except Exception as error:  # a template can raise anything that Python can
            raise RowError(f"{field}: {one_line(error) or type(error).__name__}") from None
        return "".join(pieces)

    def value(self, values: Mapping[str, Any], field: str) -> Any:
        """Like `render`, but a lone `{{ name }}` keeps its type."""
        if self._only and self._only in values:
            return values[self._only]
        return self.render(values, field)

    def holds(self, values: Mapping[str, Any], field: str) -> bool:
        return bool(self.render(values, field))


@cache
def template(source: str) -> Template:
    return Template(source)


def condition(source: str) -> Template:
    return template(f"{{% if ({source}) %}}1{{% endif %}}")


def _checked_template(source: str) -> str:
    try:
        template(source)
    except TemplateSyntaxError as error:
        raise ValueError(f"line {error.lineno} of the template: {error.message}") from None
    except (RecursionError, SyntaxError):
        raise ValueError("the template is nested too deeply") from None
    return source


def _checked_condition(source: str) -> str:
    try:
        condition(source)
    except (TemplateSyntaxError, RecursionError, SyntaxError):
        raise ValueError('must be an expression without braces, such as: level == "easy"') from None
    return source


TemplateText = Annotated[str, AfterValidator(_checked_template)]
ConditionText = Annotated[str, AfterValidator(_checked_condition)]
