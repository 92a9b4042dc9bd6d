"""A request's input in a form common to the three APIs: measured, fingerprinted and checked as it is read."""

import json
from hashlib import blake2b
from typing import Any, Literal, NamedTuple

from earmark.orchestrator.testing._script import Line
from earmark.orchestrator.testing._simulator import tokens
from earmark.orchestrator.testing._simulator.rules import Rejection

Role = Literal["system", "user", "assistant", "tool"]


class Prefix(NamedTuple):
    """The input up to the end of one block."""

    fingerprint: str
    tokens: int
    role: Role | None
    """None for a tool's definition."""
    message: int
    block: int
    """Its number among the request's blocks, where a tool result with all its parts is one."""


class Marker(NamedTuple):
    """A request to cache a prefix."""

    position: int
    """An index into `Transcript.prefixes`."""
    long_ttl: bool


class Transcript:
    """Built block by block, in the order that the model reads: output schema, tools, system prompt, messages."""

    def __init__(self, schema: dict[str, Any] | None) -> None:
        self.schema = schema
        self.tokens = 0 if schema is None else tokens.in_json(schema)
        self.prefixes: list[Prefix] = []
        self.markers: list[Marker] = []
        self.replies = 0
        self.images = 0
        self.role: Role | None = None
        self._blocks = 0
        self._uncacheable_tokens = 0
        self._messages: list[tuple[Role, list[str]]] = []
        self._hash = blake2b(digest_size=16)
        self._call_ids: set[str] = set()
        self._unanswered: set[str] = set()

    @property
    def fingerprint(self) -> str:
        """Identifies the tools and messages so far."""
        return self._hash.hexdigest()

    def lines(self) -> list[Line]:
        return [Line(role, "\n".join(texts)) for role, texts in self._messages]

    def define_tool(self, definition: dict[str, Any]) -> None:
        """Add a tool. Tools come before every message."""
        hidden = 0 if self.prefixes else tokens.TOOL_PROMPT
        self.add(definition, hidden + tokens.in_json(definition))

    def begin(self, role: Role) -> None:
        """Start a message."""
        if role not in ("system", "user", "assistant", "tool"):
            raise Rejection(f"Unknown role {role!r}.")
        if role != "tool":
            self.check_answered()
        self.role = role
        self.replies += role == "assistant"
        self.tokens += tokens.PER_MESSAGE
        self._messages.append((role, []))

    def add(self, block: Any, size: int) -> None:
        """Add a block that scripts are not shown."""
        self._hash.update(json.dumps((self.role, block), sort_keys=True).encode())
        self.tokens += size
        self._blocks += self.role != "tool"
        cacheable = self.tokens - self._uncacheable_tokens
        self.prefixes.append(Prefix(self.fingerprint, cacheable, self.role, len(self._messages), self._blocks))

    def add_uncacheable_instructions(self, text: str) -> None:
        """Add instructions that the model reads after the messages, so that they are in no prefix."""
        size = tokens.PER_MESSAGE + tokens.in_text(text)
        self.tokens += size
        self._uncacheable_tokens += size
        self._messages.append(("system", [text]))

    def add_text(self, text: str) -> None:
        self.add(text, tokens.in_text(text))
        self._messages[-1][1].append(text)

    def add_call(self, call_id: str, name: str, arguments: str) -> None:
        if call_id in self._call_ids:
            raise Rejection(f"Tool call ids must be unique, and {call_id} appears twice.")
        self._call_ids.add(call_id)
        self._unanswered.add(call_id)
        self.add((call_id, name, arguments), tokens.in_text(name + arguments))
        self._messages[-1][1].append(f"{name}({arguments})")

    def begin_result(self, call_id: str, *, failed: bool = False) -> None:
        """Start the message that answers a tool call."""
        if call_id not in self._unanswered:
            raise Rejection(f"The tool result for {call_id} has no unanswered tool call right before it.")
        self._unanswered.remove(call_id)
        self.begin("tool")
        self._blocks += 1
        self.add((call_id, failed), 0)

    def mark(self, *, long_ttl: bool) -> None:
        """Ask for everything so far to be cached."""
        self.markers.append(Marker(len(self.prefixes) - 1, long_ttl))

    def check_answered(self) -> None:
        if self._unanswered:
            raise Rejection(f"These tool calls have no result right after them: {', '.join(sorted(self._unanswered))}.")
