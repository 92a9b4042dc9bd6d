"""OpenAI's Embeddings API. A vector depends only on its input, and means nothing."""

import random
import struct
from base64 import b64encode
from typing import Any

from earmark.orchestrator.testing._simulator import tokens
from earmark.orchestrator.testing._simulator.api import Json
from earmark.orchestrator.testing._simulator.billing import BilledUsage
from earmark.orchestrator.testing._simulator.rules import Rejection, whole_number

DIMENSIONS = 8
MAX_INPUTS = 2_048


def embed(body: Json) -> tuple[Json, BilledUsage]:
    """The reply, and what it is billed for."""
    if unknown := body.keys() - {"model", "input", "dimensions", "encoding_format", "user"}:
        raise Rejection(f"Unknown parameter: {min(unknown)}.", code="unknown_parameter")
    given = body.get("input")
    inputs = [given] if isinstance(given, str) or _is_tokens(given) else given
    if not (isinstance(inputs, list) and 0 < len(inputs) <= MAX_INPUTS):
        raise Rejection(f"'input' must hold 1 to {MAX_INPUTS} texts or arrays of tokens.")
    if not all(each and (isinstance(each, str) or _is_tokens(each)) for each in inputs):
        raise Rejection("Each input must be a text or an array of tokens, and not empty.")
    dimensions = whole_number(body, "dimensions", minimum=1) or DIMENSIONS
    data = [
        {"object": "embedding", "index": index, "embedding": _vector(each, dimensions, body.get("encoding_format"))}
        for index, each in enumerate(inputs)
    ]
    size = sum(tokens.in_text(each) if isinstance(each, str) else len(each) for each in inputs)
    usage = {"prompt_tokens": size, "total_tokens": size}
    billed = BilledUsage(input=size, cache_read=0, short_write=0, long_write=0, output=0, thinking=0, searches=0)
    return {"object": "list", "data": data, "model": body["model"], "usage": usage}, billed


def _is_tokens(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


def _vector(source: object, dimensions: int, encoding: str | None) -> list[float] | str:
    seeded = random.Random(str(source))
    vector = [seeded.randint(-128, 128) / 128 for _ in range(dimensions)]  # exact as 32-bit floats
    return b64encode(struct.pack(f"<{dimensions}f", *vector)).decode() if encoding == "base64" else vector
