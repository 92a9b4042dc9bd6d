"""Messages as JSON, for a conversation that continues in another process."""

from collections.abc import Sequence
from dataclasses import fields
from functools import cache
from typing import Any

import orjson
from pydantic import TypeAdapter

from earmark.agents.messages import Message, Reply, ToolResults, User
from earmark.agents.text import explain, to_json

FORMAT = 1
_KINDS: dict[str, type[Message]] = {"user": User, "reply": Reply, "tool_results": ToolResults}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def dump_messages(messages: Sequence[Message]) -> str:
    """A reply's parsed `output` is left out; its text is kept."""
    saved = [
        {"kind": _NAMES[type(message)]}
        | {
            field.name: getattr(message, field.name)
            for field in fields(message)
            if field.name not in ("output", "items")
        }
        for message in messages
    ]
    return to_json({"format": FORMAT, "messages": saved})


def load_messages(text: str | bytes) -> list[Message]:
    """Raises ValueError for anything that `dump_messages` did not write."""
    try:
        saved = orjson.loads(text)
        if saved["format"] != FORMAT:
            raise ValueError(f"they are in format {saved['format']!r}, and this Earmark reads format {FORMAT}")
        return [_adapter(message["kind"]).validate_python(message) for message in saved["messages"]]
    except (KeyError, TypeError, ValueError) as error:
        problem = explain(error) if isinstance(error, ValueError) else "they were not written by dump_messages"
        raise ValueError(f"These messages can't be read: {problem}.") from None


@cache
def _adapter(kind: str) -> TypeAdapter[Any]:
    return TypeAdapter(_KINDS[kind])
