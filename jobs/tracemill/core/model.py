"""The base of every manifest field. A field's docstring is its text in the CRD and the reference."""

import os
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from tracemill.core.errors import ManifestError
from tracemill.core.hashing import digest

Name = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$", max_length=40)]
DatasetName = Annotated[str, Field(pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", max_length=253)]
Column = Annotated[str, Field(min_length=1, max_length=256)]
Uri = Annotated[str, Field(min_length=1, max_length=2048)]
Share = Annotated[float, Field(ge=0, le=1)]


class Model(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    def written(self) -> dict[str, Any]:
        """The fields as a manifest spells them, without those left at their default."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)

    def one_of(self, names: Iterable[str]) -> str:
        """The name of the only one of these fields that is set."""
        names = list(names)
        chosen = [name for name in names if getattr(self, name) is not None]
        if len(chosen) != 1:
            raise ValueError(f"needs exactly one of {', '.join(map(to_camel, names))}")
        return chosen[0]


class SecretRef(Model):
    """One key of a Secret. On one machine, the environment variable that `key` names."""

    secret: DatasetName
    """The Secret's name, in the TraceDataset's namespace."""
    key: Annotated[str, Field(pattern=r"^[-._a-zA-Z0-9]+$", max_length=253)]
    """The key within the Secret."""

    @property
    def variable(self) -> str:
        """Where a Job gets the value. Not `key` itself, which two Secrets may share."""
        return f"TRACEMILL_SECRET_{digest(self.secret, self.key)[:12].upper()}"

    def read(self, field: str) -> str:
        value = (os.environ.get(self.variable) or os.environ.get(self.key, "")).strip()
        if not value:
            raise ManifestError(f"{field}: the environment variable {self.key} is not set")
        return value


class EnvVar(Model):
    """An environment variable."""

    name: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$", max_length=253)]
    """The variable's name."""
    value: str | None = None
    """A plain value."""
    value_from: SecretRef | None = None
    """A secret value."""

    def read(self, field: str) -> str:
        return self.value_from.read(field) if self.value_from else self.value or ""
