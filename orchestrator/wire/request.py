"""A request that grows one message at a time, and always knows a bound on its input."""

from typing import NamedTuple

from earmark.orchestrator.wire.api import Api
from earmark.orchestrator.wire.encoding import Json, decode, encode, most_tokens, strings
from earmark.orchestrator.wire.prose import Prose
from earmark.orchestrator.wire.terms import Terms

FRAMING = 64
"""Tokens around a whole request, and slack for text that is tokenized differently once it is joined."""
_NO_LABELS: dict[str, str] = {}
TOOL_CHOICE = 256
_BYTES_PER_TOKEN = 3


def rendered_again(arguments: str) -> int:
    """Room for a replayed tool call to take more tokens than it did as output, as when its text is escaped."""
    return len(arguments) // 4 if arguments.isascii() else len(arguments.encode("unicode_escape"))


class Head:
    """Everything in a request but its messages and its output limit, inspected and encoded once."""

    __slots__ = ("anchor", "api", "encoded", "fields", "headers", "limit_key", "opening", "size", "terms")

    def __init__(self, api: Api, fields: Json, *, listed: bool, headers: dict[str, str] | None = None) -> None:
        """`listed` says that the vendor's billing applies, where an unnamed tier means an account setting."""
        if listed and fields.get("service_tier") in (None, "auto"):
            fields = {**fields, "service_tier": api.standard_tier}
        self.api, self.fields, self.headers = api, fields, headers or {}
        if "multi_agent" in fields:
            self.headers = {"openai-beta": "responses_multi_agent=v1", **self.headers}
        self.limit_key = api.limit_keys[0 if listed else -1].encode()
        self.opening: tuple[bytes, ...] = ()
        """Messages that every request with this head begins with."""
        self.terms = Terms()
        api.inspect(fields, self.terms)
        self.encoded = encode(fields)[:-1]
        self.size = most_tokens(self.encoded) + self.terms.allowance + FRAMING
        self.anchor = Anchor(0, self.size, self.size // _BYTES_PER_TOKEN)


class Anchor(NamedTuple):
    """What is known of the head and the first `items` messages together."""

    items: int
    most: int
    likely: int


class Request:
    """Each message is encoded and measured once, so a step costs the same however long the history is."""

    __slots__ = ("__weakref__", "_opaque", "_prose", "_sizes", "anchors", "head", "items", "labels", "terms")

    def __init__(self, head: Head) -> None:
        self.head, self.terms = head, head.terms
        self.items: list[bytes] = []
        self.labels = _NO_LABELS
        """Headers that tell a gateway whose call this is."""
        self.anchors = [head.anchor]
        self._sizes = [0]  # running totals
        self._opaque: tuple[int, ...] = (
            (0,) if head.terms.opaque else ()
        )  # positions, from 1, of items whose bytes bound nothing
        self._prose: Prose | None = None
        for encoded in head.opening:
            self._append(encoded)

    def add(self, item: Json) -> None:
        """Add a message that is known to hold only text."""
        self._append(encode(item))

    def _append(self, encoded: bytes) -> None:
        self.items.append(encoded)
        self._sizes.append(self._sizes[-1] + most_tokens(encoded))

    def add_inspected(self, item: Json, paid_for: set[str] | None = None) -> None:
        """Add any message. Strings in `paid_for` came in a reply whose output an anchor already counts."""
        terms = Terms()
        self.head.api.inspect_item(item, self.head.fields["model"], terms)
        self.add(item)
        self.allow(terms.allowance + terms.tool_loads * len(self.head.encoded))
        self.terms = self.terms.including(terms)
        if terms.opaque or not (paid_for or set()).issuperset(terms.sealed):
            self._opaque += (len(self.items),)
        if paid_for:
            self._discount(item, paid_for)

    def _discount(self, item: Json, paid_for: set[str]) -> None:
        new = 0
        for key, text in strings(item):
            if text not in paid_for:
                new += most_tokens(encode(text))
                continue
            paid_for.remove(text)
            self.allow(rendered_again(text) - len(text) if key == "arguments" else -len(text))
        if item.get("type") == "reasoning":  # its keys only wrap the sealed text, and are not shown to the model
            self._sizes[-1] = min(self._sizes[-1], self._sizes[-2] + new + FRAMING)

    def allow(self, tokens: int) -> None:
        """The last message may be rendered with this many tokens more than its bytes."""
        self._sizes[-1] += tokens

    def anchor(self, most: int, likely: int | None = None) -> None:
        """Record that the request as it stands is no more than `most` tokens."""
        self.anchors.append(Anchor(len(self.items), most, most if likely is None else likely))

    def truncate(self, items: int) -> None:
        """Drop later messages, and all that was known of them."""
        self.items = self.items[:items]
        del self._sizes[items + 1 :]
        if self._prose:
            self._prose.truncate(items)
        while self.anchors[-1].items > items:
            self.anchors.pop()
        self._opaque = tuple([position for position in self._opaque if position <= items])

    def vary(self, head: Head) -> None:
        """Change only the tool choice or the cache markers."""
        if head.fields.get("tool_choice") != self.head.fields.get("tool_choice"):
            self.anchors = [anchor._replace(most=anchor.most + TOOL_CHOICE) for anchor in self.anchors]
        self.head, self.terms = head, head.terms

    @property
    def bound(self) -> int:
        """The most input tokens, unless it `is_opaque`."""
        items, most, _ = self.anchors[-1]
        return most + self._sizes[-1] - self._sizes[items]

    @property
    def likely(self) -> int:
        """An estimate, for forecasts and context windows. Never for holds."""
        items, _, likely = self.anchors[-1]
        return likely + (self._sizes[-1] - self._sizes[items]) // _BYTES_PER_TOKEN

    @property
    def is_opaque(self) -> bool:
        return bool(self._opaque) and (len(self.anchors) == 1 or self._opaque[-1] > self.anchors[-1].items)

    @property
    def is_counted(self) -> bool:
        """Whether an anchor covers all of it."""
        return len(self.anchors) > 1 and self.anchors[-1].items == len(self.items)

    @property
    def size(self) -> int:
        """The bound that bytes alone give."""
        return self.head.size + self._sizes[-1]

    @property
    def prompt(self) -> str:
        """All the text that the model would be shown."""
        self._prose = self._prose or Prose(self.head.fields)
        return self._prose.of(self.items)

    def body(self, limit: int, *, stream: bool) -> bytes:
        head = self.head
        streaming = head.api.stream_fields if stream else b""
        middle = b',%b"%b":%d,"%b":[' % (streaming, head.limit_key, limit, head.api.items_key.encode())
        return b"".join((head.encoded, middle, b",".join(self.items), b"]}"))

    def count_body(self) -> bytes:
        return encode(self.head.api.count_body(self.head.fields, list(map(decode, self.items))))
