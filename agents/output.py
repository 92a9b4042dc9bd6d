"""Asking for a typed answer, and reading it."""

import re
from collections.abc import Callable
from typing import Any, Generic

import orjson
from pydantic import PydanticUserError, TypeAdapter
from typing_extensions import TypedDict

from earmark.agents.errors import SetupError
from earmark.agents.result import OutputT
from earmark.agents.schema import NotStrict, adapter_for, is_recursive, schema_of, strict

_FENCED = re.compile(r"```(?:json)?(.*)```", re.S | re.I)


class Output(Generic[OutputT]):
    """An output type's schema and parser."""

    def __init__(self, kind: type[OutputT], adjust: Callable[[dict[str, Any]], None] | None = None) -> None:
        self.schema: dict[str, Any] | None = None
        """For the provider to enforce; None for text, and for types that it can't enforce."""
        self.request = ""
        """The schema in words, for those types and for servers that ignore `schema`."""
        self._adapter: TypeAdapter[Any] | None = None
        if kind is str:
            return
        try:
            self._adapter = adapter_for(kind)
            schema = schema_of(self._adapter)
        except (NameError, PydanticUserError) as error:
            raise SetupError(f"{kind!r} has no JSON schema; use a pydantic model or a dataclass.") from error
        self._wrapped = schema.get("type") != "object"  # providers take only an object at the top
        if self._wrapped:
            self._adapter = TypeAdapter(TypedDict("Answer", {"value": kind}))  # type: ignore[operator]
            schema = schema_of(self._adapter)
        if adjust:
            adjust(schema)
        self.request = f"Answer with only JSON that follows this schema: {orjson.dumps(schema).decode()}"
        try:
            self.schema = None if is_recursive(schema) else strict(schema)
        except NotStrict:
            self.schema = None

    def parse(self, text: str) -> OutputT:
        """Raises ValueError if the text is not a valid answer."""
        text = text.strip()
        if not text:
            raise ValueError("The answer was empty.")
        value: Any = text
        if self._adapter is not None:
            fenced = _FENCED.fullmatch(text)
            value = self._adapter.validate_json(fenced[1] if fenced else text)
            value = value["value"] if self._wrapped else value
        output: OutputT = value
        return output
