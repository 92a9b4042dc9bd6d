"""`typing.TypedDict` on Python 3.11, where pydantic accepts only the one from typing_extensions."""

import dataclasses
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Generic, get_args, get_origin, get_type_hints

import typing_extensions
from pydantic import GetCoreSchemaHandler


def accept_typed_dicts(kind: Any, local_names: Mapping[str, Any]) -> None:
    """Give each `typing.TypedDict` within a type pydantic's schema hook, which points to an equal backported one."""
    pending, seen = [kind], set()
    while pending:
        part = pending.pop()
        pending += get_args(part)
        part = get_origin(part) or part
        if not isinstance(part, type) or part in seen:
            continue
        seen.add(part)
        if typing_extensions.is_typeddict(part) or dataclasses.is_dataclass(part) or issubclass(part, tuple):
            with suppress(NameError):  # pydantic reports it
                fields = get_type_hints(part, localns={**local_names, part.__name__: part}, include_extras=True)
                pending += fields.values()
                if typing.is_typeddict(part) and not hasattr(part, "__get_pydantic_core_schema__"):
                    _add_schema_hook(part, fields)


def _add_schema_hook(original: Any, fields: dict[str, Any]) -> None:
    body = {"__annotations__": fields, "__module__": original.__module__, "__doc__": original.__doc__}
    bases: tuple[Any, ...] = (typing_extensions.TypedDict,)
    if parameters := getattr(original, "__parameters__", ()):
        bases += (Generic[parameters],)  # type: ignore[index]
    backport: Any = types.new_class(original.__name__, bases, exec_body=lambda namespace: namespace.update(body))
    for name in ("__required_keys__", "__optional_keys__", "__pydantic_config__"):
        if hasattr(original, name):
            setattr(backport, name, getattr(original, name))

    def schema(source: Any, handler: GetCoreSchemaHandler) -> Any:
        return handler.generate_schema(backport[get_args(source)] if get_args(source) else backport)

    original.__get_pydantic_core_schema__ = staticmethod(schema)
