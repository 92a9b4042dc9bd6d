"""Requests that other programs wrote. Each arrives whole, so what it shares with an earlier one has to be found."""

import re
from collections import OrderedDict
from hashlib import blake2b
from typing import Any, NamedTuple

from earmark.agents.messages import Usage
from earmark.orchestrator.wire.api import MISSHAPEN, Api
from earmark.orchestrator.wire.encoding import Json, encode, strings
from earmark.orchestrator.wire.request import FRAMING, Head, Request

_MAX_ECHOES = 256
_MARKER = re.compile(rb',?"cache_control":\{(?:"(?:type|ttl)":"\w{1,9}",?){1,2}\}')
"""Clients move their cache markers along at each turn, which changes no token."""


class Malformed(ValueError):
    """The body is not a request of its API."""


class Parsed(NamedTuple):
    request: Request
    limit: int | None
    stream: bool
    wants_usage: bool
    """Whether its stream is to end with usage, which on Chat has to be asked for."""
    key: bytes
    """Stands for the head and all the messages."""


def model_of(body: Any) -> str:
    if not isinstance(body, dict) or not isinstance(body.get("model"), str) or not 0 < len(body["model"]) <= 200:
        raise Malformed("The body must be a JSON object that names its model.")
    model: str = body["model"]
    return model


class Memory:
    """The usage of recent requests, so that one that extends another is bounded by what that one really took."""

    def __init__(self, size: int = 4_096) -> None:
        self._size = size
        self._seen: OrderedDict[bytes, tuple[int, tuple[int, ...]]] = OrderedDict()

    def parse(self, api: Api, body: Json, *, listed: bool, headers: dict[str, str] | None = None) -> Parsed:
        fields = dict(body)
        items = fields.pop(api.items_key, None) or []
        limits = [limit for key in api.limit_keys if (limit := fields.pop(key, None)) is not None]
        stream = fields.pop("stream", None) or False
        options = {"include_usage": True}
        if b"stream_options" in api.stream_fields and not isinstance(
            options := fields.pop("stream_options", None) or {}, dict
        ):
            raise Malformed("stream_options must be an object.")
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if any(type(limit) is not int or not 0 <= limit < 2**31 for limit in limits):
            raise Malformed(f"{api.limit_keys[0]} must be a whole number of tokens.")
        if not isinstance(stream, bool) or not isinstance(items, list):
            raise Malformed(f"stream must be true or false, and {api.items_key} must be a list.")
        try:
            request, key = self._build(Head(api, fields, listed=listed, headers=headers), items)
        except MISSHAPEN as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else "a part of it has the wrong type"
            raise Malformed(f"The request can't be read: {problem}.") from None
        return Parsed(request, min(limits, default=None), stream, bool(options.get("include_usage")), key)

    def remember(self, parsed: Parsed, usage: Usage, reply: Json) -> None:
        terms = parsed.request.terms
        if terms.unbounded or terms.shifting:
            return
        output = reply.get("content") or reply.get("output") or reply.get("choices")
        said = tuple([hash(text) for _, text in strings(output) if len(text) > 16][:_MAX_ECHOES])
        self._seen[parsed.key] = (usage.input_tokens + usage.output_tokens + FRAMING, said)
        if len(self._seen) > self._size:
            self._seen.popitem(last=False)

    def _build(self, head: Head, items: list[Json]) -> tuple[Request, bytes]:
        digest = blake2b(head.api.name.encode() + encode(head.headers) + _MARKER.sub(b"", head.encoded), digest_size=16)
        known, tokens, said = 0, 0, tuple[int, ...]()
        for position, item in enumerate(items[:-1], 1):
            digest.update(_MARKER.sub(b"", encode(item)))
            if seen := self._seen.get(digest.digest()):
                known, (tokens, said) = position, seen
        digest.update(_MARKER.sub(b"", encode(items[-1:])[1:-1]))
        request = Request(head)
        for item in items[:known]:
            request.add_inspected(item)
        if known:
            request.anchor(tokens)
        echoes = [item for item in items[known:] if _is_from_model(item)] if known else []
        paid_for = {text for _, text in strings(echoes) if hash(text) in said}
        for item in items[known:]:
            request.add_inspected(item, paid_for if _is_from_model(item) else None)
        return request, digest.digest()


def _is_from_model(item: Json) -> bool:
    return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")
