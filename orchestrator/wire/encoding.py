"""JSON as it is sent, and the most tokens that it can become."""

import unicodedata
from collections.abc import Iterator
from typing import Any, TypeAlias

from earmark.agents.text import encode

__all__ = ["Json", "encode", "most_tokens", "strings"]

Json: TypeAlias = dict[str, Any]


def most_tokens(encoded: bytes) -> int:
    """A token is at least one byte, but a tokenizer may normalize the text first, which can lengthen it."""
    if encoded.isascii():
        return len(encoded)
    return max(len(encoded), len(unicodedata.normalize("NFKC", encoded.decode()).encode()))


def strings(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string in a JSON value, with the key that it is under."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict):
        for name, part in value.items():
            yield from strings(part, name)
    elif isinstance(value, list):
        for part in value:
            yield from strings(part, key)
