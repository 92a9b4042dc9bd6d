"""How many tokens the simulator sees in things."""

from typing import Any

from earmark.agents._text import encode

PER_MESSAGE = 4
TOOL_PROMPT = 350
IMAGE = 1_500
PDF = 3_000
SEARCH_RESULTS = 5_000


def in_text(text: str) -> int:
    return -(-len(text.encode()) // 4)


def in_json(value: Any) -> int:
    return in_text(compact(value))


def compact(value: Any) -> str:
    """A value as the JSON text that is measured and sent."""
    return encode(value).decode()
