"""The built-in tool through which a model reads what was clipped from its transcript, or replaced by notes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from earmark.agents._host import Settings
from earmark.agents._messages import Message, Reply, ToolResults
from earmark.agents._text import clip
from earmark.agents._tools import Tool, as_tool

NAME = "read_earlier"
_PAGE_CHARS = 16_000
_offering: WeakKeyDictionary[Settings, Settings] = WeakKeyDictionary()


class _Reader:
    def __init__(self, messages: Sequence[Message], page_chars: int) -> None:
        self._messages, self._page_chars = messages, page_chars

    async def read_earlier(self, number: int | None = None, start: int = 0) -> str:
        """Read a page of something that was clipped or left out of this conversation.

        Args:
            number: Which part to read. Leave it out to list the parts.
            start: The character to start at.
        """
        parts = list(_parts(self._messages))
        if number is None:
            text = "\n".join(f"{n}. {title} ({len(text):,} characters)" for n, (_, title, text) in enumerate(parts, 1))
        elif 1 <= number <= len(parts):
            text = parts[number - 1][2]
        else:
            raise ValueError(f"The parts are numbered from 1 to {len(parts)}.")
        end = (start := max(0, start)) + self._page_chars
        return text[start:end] + (f"\n[It has {len(text):,} characters: go on with start={end}.]" * (end < len(text)))


def offering_it(settings: Settings) -> Settings:
    """The same object for all the agents that share `settings`, so that they still share a cached prefix."""
    if any(tool.name == NAME for tool in settings.tools):
        return settings
    if (offering := _offering.get(settings)) is None:
        offering = _offering[settings] = replace(settings, tools=(*settings.tools, tool_over((), None)))
    return offering


def tool_over(messages: Sequence[Message], window: int | None) -> Tool:
    """In a small context window, a page is about a quarter of it."""
    return as_tool(_Reader(messages, min(_PAGE_CHARS, window or _PAGE_CHARS)).read_earlier)


def pointers(messages: Sequence[Message]) -> dict[str, str]:
    """By the id of a tool call, the line that tells the model where the whole of its result is."""
    numbered = enumerate(_parts(messages), 1)
    return {call_id: f"\n[{NAME}(number={n}) has all of it.]" for n, (call_id, _, _) in numbered if call_id}


def _parts(messages: Sequence[Message]) -> Iterator[tuple[str, str, str]]:
    """Each message and each tool result: the id of its call if it has one, a title, and its text."""
    calls: dict[str, str] = {}
    for message in messages:
        if isinstance(message, ToolResults):
            for result in message.results:
                title = f"The result of {clip(calls.get(result.call_id, 'a tool'), 120)}"
                yield result.call_id, " ".join(title.split()), result.whole or result.text
        elif isinstance(message, Reply):
            calls = {call.id: f"{call.name}({call.arguments})" for call in message.tool_calls}
            yield "", "Your reply", "\n".join(filter(None, [message.text, *calls.values()]))
        else:
            yield "", "The user's message", message.text
