"""Requests that other programs wrote. Each arrives whole, so what it shares with an earlier one has to be found."""

import re
from collections import OrderedDict
from hashlib import blake2b, sha256
from typing import Any, NamedTuple

import jiter

from earmark.agents._errors import SetupError
from earmark.agents._messages import Usage
from earmark.orchestrator._wire.api import SHAPE_ERRORS, Api
from earmark.orchestrator._wire.billing_facts import BillingFacts
from earmark.orchestrator._wire.dialect import Dialect
from earmark.orchestrator._wire.earlier_replies import EarlierReply, UnsizedParts, facts_of_reply, unsized_parts
from earmark.orchestrator._wire.embeddings import EmbeddingRequest
from earmark.orchestrator._wire.encoding import Json, encode, strings
from earmark.orchestrator._wire.prompt_text import is_from_model
from earmark.orchestrator._wire.provider_ids import may_name_ids
from earmark.orchestrator._wire.request import FRAMING, TOOL_CHOICE, Request, RequestPrefix

_MAX_DIGESTS = 256
_MARKER = re.compile(rb',?"cache_control":\{(?:"(?:type|ttl)":"\w{1,9}",?){1,2}\}')
"""Clients move their cache markers along at each turn, which changes no token."""
_TOOLS_OFF = ("none", {"type": "none"})
_SEALED = frozenset({"signature", "encrypted_content", "data"})
_ALL_SIZED = UnsizedParts()
_TYPES: dict[str, tuple[str, tuple[type, ...]]] = {
    name: (wanted, types)
    for wanted, types, names in (
        ("true or false", (bool,), "stream store parallel_tool_calls background"),
        ("a number", (int, float), "temperature top_p frequency_penalty presence_penalty"),
        ("text", (str,), "previous_response_id"),
        ("a list", (list,), "messages tools functions stop_sequences include"),
        ("text or a list", (str, list), "input system instructions stop"),
        ("an object", (dict,), "stream_options metadata thinking reasoning text response_format output_config"),
    )
    for name in names.split()
}


class MalformedRequest(ValueError):
    """The body is not a request of its API."""


class ClientRequest(NamedTuple):
    request: Request
    limit: int | None
    stream: bool
    wants_usage: bool
    """Whether its stream is to end with usage, which on Chat has to be asked for."""
    key: bytes
    """Stands for the prefix and all the messages."""
    unsized: UnsizedParts = _ALL_SIZED
    notable: tuple[int, ...] = ()
    """The indexes of the messages that may be more than plain text: they bear on the bill, or name an id."""


class CachedUsage(NamedTuple):
    tokens: int
    """The most that a request and its reply take together."""
    said: tuple[int, ...]
    """Digests of the reply's longer strings."""
    notable: tuple[int, ...] | None = None
    """As in `ClientRequest`, if it is known. A request that extends this one has no need to inspect the others."""


_UNSEEN = CachedUsage(0, ())


def parse_json(data: bytes) -> Any:
    """Strictly, since a provider might read an ambiguous body in another way than the one that was priced."""
    try:
        return jiter.from_json(
            data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, catch_duplicate_keys=True, cache_mode="keys"
        )
    except ValueError as error:
        problem = str(error)[:200].replace("recursion limit exceeded", "it is nested more than 200 deep")
        raise MalformedRequest(f"The body is not usable JSON: {problem}.") from None


def model_of(body: Any) -> str:
    if not isinstance(body, dict) or not isinstance(body.get("model"), str) or not 0 < len(body["model"]) <= 200:
        raise MalformedRequest("The body must be a JSON object that names its model.")
    model: str = body["model"]
    return model


def parse_embedding(body: Json) -> ClientRequest:
    try:
        request = EmbeddingRequest(body)
    except ValueError as error:
        raise MalformedRequest(str(error)) from None
    return ClientRequest(request, 0, False, False, blake2b(request.body(0, stream=False), digest_size=16).digest())


class UsageCache:
    """The usage of recent requests, so that one that extends another is bounded by what that one really took."""

    def __init__(self, size: int = 4_096) -> None:
        self._size = size
        self._seen: OrderedDict[bytes, CachedUsage] = OrderedDict()
        self.earlier_replies: dict[str, EarlierReply] = {}
        """By the names in them, for a run's scoped clients. A gateway keeps its own in the store."""

    def parse(
        self, dialect: Dialect, body: Json, *, headers: dict[str, str] | None = None, owner: str = ""
    ) -> ClientRequest:
        """One owner's requests tell nothing of another's."""
        _check_types(api := dialect.api, body)
        fields = dict(body)
        items = fields.pop(api.items_key, None) or []
        limits = [limit for key in api.limit_keys if (limit := fields.pop(key, None)) is not None]
        stream, wants_usage = fields.pop("stream", None) or False, True
        if b"stream_options" in api.stream_fields:
            wants_usage = bool((fields.pop("stream_options", None) or {}).get("include_usage"))
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        try:
            request, key, unsized, notable = self._build(RequestPrefix(dialect, fields, headers), items, owner)
        except SetupError:
            raise
        except SHAPE_ERRORS as error:
            problem = f"lacks {error}" if isinstance(error, KeyError) else "has a value of the wrong type"
            raise MalformedRequest(f"{_unreadable_part(api, fields, items)} {problem}.") from None
        _check_tokens("thinking.budget_tokens", request.billing.least_output - 1)
        return ClientRequest(request, min(limits, default=None), stream, wants_usage, key, unsized, notable)

    def remember(self, parsed: ClientRequest, usage: Usage, reply: Json) -> CachedUsage | None:
        billing = parsed.request.billing
        if billing.unbounded or billing.server_edits_prompt or isinstance(parsed.request, EmbeddingRequest):
            return None
        if parsed.request.fields.get("tools") and facts_of_reply(parsed.request, reply).earlier_items:
            return None  # a hosted tool has run, so the usage is not that of one prompt
        output = reply.get("content") or reply.get("output") or reply.get("choices")
        said = tuple([_digest(key, text) for key, text in strings(output) if len(text) > 16][:_MAX_DIGESTS])
        seen = CachedUsage(usage.input_tokens + usage.output_tokens + FRAMING, said, parsed.notable)
        self.learn(parsed.key, seen)
        return seen

    def learn(self, key: bytes, seen: CachedUsage) -> None:
        self._seen[key] = seen
        if len(self._seen) > self._size:
            self._seen.popitem(last=False)

    def _build(
        self, prefix: RequestPrefix, items: list[Json], owner: str
    ) -> tuple[Request, bytes, UnsizedParts, tuple[int, ...]]:
        encoded = list(map(encode, items))
        unmarked = list(map(_without_markers, encoded))
        key, known, seen = self._longest_seen(prefix, unmarked, owner)
        request, notable = Request(prefix), []

        def inspect(index: int, paid_for: set[str] | None = None) -> None:
            is_plain = request.add_inspected(items[index], paid_for, encoded=encoded[index])
            if not is_plain or may_name_ids(request.items[-1]):
                notable.append(index)

        suspect = range(known) if seen.notable is None or prefix.dialect.edit_message else set(seen.notable)
        for index in range(known):
            if index in suspect or unmarked[index] != encoded[index]:
                inspect(index)
            else:
                request.add_encoded(encoded[index])
        if known:
            request.anchor(seen.tokens)
        echoes = [item for item in items[known:] if is_from_model(item)] if known else []
        paid_for = {text for name, text in strings(echoes) if _digest(name, text) in seen.said}
        unused = set(paid_for)
        for index in range(known, len(items)):
            inspect(index, unused if is_from_model(items[index]) else None)
        unsized = unsized_parts(request, items[known:], paid_for - unused) if request.is_opaque else _ALL_SIZED
        return request, key, unsized, tuple(notable)

    def _longest_seen(self, prefix: RequestPrefix, items: list[bytes], owner: str) -> tuple[bytes, int, CachedUsage]:
        """The request's key, and the number of messages and the usage of the longest request that it extends."""
        # Turning tools off, as a write-up does, adds little to a prompt. Turning them on may add them all.
        fields, mark = prefix.encoded, b"off" if prefix.fields.get("tool_choice") in _TOOLS_OFF else b""
        if mark or "client_metadata" in prefix.fields:  # Codex changes that at each turn, and no model is shown it
            ignored = ("client_metadata", "tool_choice") if mark else ("client_metadata",)
            fields = encode({name: value for name, value in prefix.fields.items() if name not in ignored})[:-1]
        digest = sha256(encode([owner, prefix.api.name, prefix.headers]) + _without_markers(fields))
        earlier = []
        for item in items:
            earlier.append(digest.digest())
            digest.update(item)
        key = digest.digest() + mark
        for count in reversed(range(1, len(items))):
            if seen := self._seen.get(earlier[count] + mark):
                return key, count, seen
            if mark and (seen := self._seen.get(earlier[count])):
                return key, count, seen._replace(tokens=seen.tokens + TOOL_CHOICE)
        return key, 0, _UNSEEN


def _without_markers(encoded: bytes) -> bytes:
    """The pattern takes far longer to find nothing than a plain search does."""
    return _MARKER.sub(b"", encoded) if b"cache_control" in encoded else encoded


def _digest(key: str, text: str) -> int:
    """Sealed reasoning is paid for only as such: sent back as plain text, it takes more tokens than it stood for."""
    return int.from_bytes(blake2b(encode([key in _SEALED, text]), digest_size=7).digest())


def _check_types(api: Api, body: Json) -> None:
    if api.items_key == "messages" and not body.get("messages"):
        raise MalformedRequest("messages must be a list of at least one message.")
    for name, value in body.items():
        if value is None:
            continue
        if name in api.limit_keys:
            _check_tokens(name, value)
        elif name in _TYPES and not isinstance(value, _TYPES[name][1]):
            raise MalformedRequest(f"{name} must be {_TYPES[name][0]}.")


def _check_tokens(name: str, value: object) -> None:
    if type(value) is not int or not 0 <= value < 2**31:
        raise MalformedRequest(f"{name} must be a whole number of tokens.")


def _unreadable_part(api: Api, fields: Json, items: list[Json]) -> str:
    """The field or the message that can't be read, found by reading each alone."""
    try:
        for name, value in fields.items():
            where = name
            api.inspect({name: value}, BillingFacts())
        for position, item in enumerate(items):
            where = f"{api.items_key}[{position}]"
            api.inspect_item(item, fields["model"], BillingFacts())
    except SHAPE_ERRORS:
        return where
    return "The request"
