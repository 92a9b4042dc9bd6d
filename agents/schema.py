"""JSON schemas as providers want them."""

import sys
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from earmark.agents.annotations import local_types
from earmark.agents.typed_dicts import accept_typed_dicts

_STRICT_KEYWORDS = frozenset({"type", "enum", "const", "description", "$ref"})
_IMPLIED_KEYWORDS = frozenset({"title", "default", "required", "additionalProperties", "discriminator"})


class _Untitled(GenerateJsonSchema):
    """A title only repeats its field's name, and is paid for on every call."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def adapter_for(kind: Any, local_names: Mapping[str, Any] | None = None) -> TypeAdapter[Any]:
    """A validator for an application's type, whose annotations may use names from the function that defines it."""
    local_names = local_types(kind) if local_names is None else local_names
    if sys.version_info < (3, 12):
        accept_typed_dicts(kind, local_names)
    adapter: TypeAdapter[Any] = TypeAdapter(kind)
    adapter.rebuild(_types_namespace=local_names)  # does nothing unless a name was missing
    return adapter


def schema_of(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    schema = adapter.json_schema(schema_generator=_Untitled)
    if reference := schema.pop("$ref", None):  # a recursive type; providers want an object at the top
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    schema.pop("title", None)
    return schema


class NotStrict(Exception):
    """The type allows values that constrained decoding can't describe, such as a dict with any keys."""


def strict(schema: dict[str, Any]) -> dict[str, Any]:
    """The subset that both vendors enforce: closed objects, all fields required, other constraints in words."""
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    if "prefixItems" in schema or not schema.keys() & {"type", "anyOf", "oneOf", "enum", "const"}:
        raise NotStrict
    if schema.get("type") == "object" and "properties" not in schema:
        raise NotStrict
    result: dict[str, Any] = {}
    in_words = []
    for keyword, value in schema.items():
        if keyword in ("properties", "$defs"):
            result[keyword] = {name: strict(part) for name, part in value.items()}
        elif keyword in ("anyOf", "oneOf"):
            result["anyOf"] = [strict(part) for part in value]
        elif keyword == "items":
            result[keyword] = strict(value)
        elif keyword in _STRICT_KEYWORDS:
            result[keyword] = value
        elif keyword not in _IMPLIED_KEYWORDS:
            in_words.append(f"{keyword}: {value}")
    if in_words:
        result["description"] = f"{result.get('description', '')} ({', '.join(in_words)})".lstrip()
    if "properties" in result:
        result |= {"required": list(result["properties"]), "additionalProperties": False}
    return result


def is_recursive(schema: dict[str, Any]) -> bool:
    """Anthropic's constrained decoding refuses a type that contains itself."""
    definitions = schema.get("$defs", {})
    uses = {
        name: {other for other in definitions if f"'#/$defs/{other}'" in repr(part)}
        for name, part in definitions.items()
    }
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False
