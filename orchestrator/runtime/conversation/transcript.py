"""A conversation as one model is shown it, which may be less than what really happened."""

import zlib
from collections.abc import Iterable
from dataclasses import replace

from earmark.agents.host import Settings
from earmark.agents.messages import Message, Reply, ToolResults, User
from earmark.agents.text import clip_evenly
from earmark.orchestrator.providers.route import Route
from earmark.orchestrator.wire.api import PrefixVariant
from earmark.orchestrator.wire.request import FRAMING, Request, replay_allowance

_LEAST_CHARS = 200
"""What is kept of each result, however tight the fit."""
_WORTH_READING = 1_500
_USUAL = {False: PrefixVariant(), True: PrefixVariant("all")}


class Transcript:
    """Messages and their encoded request, kept in step."""

    __slots__ = ("_starts", "fallbacks", "has_results", "last", "request", "route", "settings", "shown", "variant")

    def __init__(self, route: Route, settings: Settings, messages: Iterable[Message]) -> None:
        self.route, self.settings, self.variant = route, settings, _USUAL[bool(settings.cache)]
        self.request = Request(route.request_prefix(settings, self.variant))
        self.shown: list[Message] = []
        self.has_results, self.fallbacks = False, settings.fallbacks
        self.last: Reply | None = None
        """The latest reply of this model, from which its next is forecast."""
        self._starts: list[int] = []
        for message in messages:
            self.add(message)

    def remade(self, route: Route, messages: Iterable[Message]) -> "Transcript":
        remade = Transcript(route, self.settings, messages)
        remade.fallbacks = self.fallbacks
        return remade

    def add(self, message: Message) -> None:
        """Thinking is left out: it is bound to the model and the exact history that it came from."""
        request = self.request
        self._starts.append(len(request.items))
        self.shown.append(message)
        self.has_results |= isinstance(message, ToolResults)
        add = request.add_inspected if isinstance(message, User) and message.attachments else request.add
        for item in self.route.api.items(message):
            add(item)
        if isinstance(message, Reply) and message.tool_calls:
            request.allow(sum([FRAMING + 16 * call.arguments.count('":') for call in message.tool_calls]))

    def add_fresh(self, reply: Reply, input_bound: int, output_limit: int) -> None:
        """Add the reply that just came, thinking and all. Its usage bounds the request so far."""
        request, self.last = self.request, reply
        anchored = not (request.billing.unbounded or request.billing.server_edits_prompt)
        used, output = reply.usage[:2] if reply.usage else (input_bound, output_limit)
        likely = used if reply.usage else request.likely
        self._starts.append(len(request.items))
        self.shown.append(reply)
        for item in reply.items or self.route.api.items(reply):
            (request.add if anchored else request.add_inspected)(item)
        reply.items = ()
        if anchored:
            slack = sum([FRAMING + replay_allowance(call.arguments) for call in reply.tool_calls], FRAMING)
            request.anchor(used + output + slack, likely + (output if reply.usage else 0))

    @property
    def mark(self) -> str:
        """Tells the request as it stands from the others that could have been made at this step."""
        return f"{self.route.name} {zlib.crc32(self.request.prefix.encoded)} {self.request.size}"

    def vary(self, variant: PrefixVariant) -> None:
        self.variant = variant
        self.request.vary(self.route.request_prefix(self.settings, variant))

    def conclude(self, request: str) -> None:
        """Ask for a last reply, with the tools turned off."""
        self.add(User(request))
        self.vary(self.variant._replace(tools_off=True, cache="marked" if self.settings.cache else "default"))

    def clip_results(self, chars: int, *, spare_the_old: bool) -> bool:
        """Shed about `chars` of tool results. False if there is nothing left to shed.

        Sparing the old ones keeps the prefix, and with it the cache, the thinking and a tight bound.
        """
        places = [index for index, message in enumerate(self.shown) if isinstance(message, ToolResults)]
        if not places:
            return False
        old, new = self._texts(places[:-1]), self._texts(places[-1:])
        old_size, new_size = sum(map(len, old)), sum(map(len, new))
        budget = old_size + new_size - chars
        for_new = budget - old_size
        if not (spare_the_old and for_new >= _WORTH_READING):
            for_new = max(for_new, budget // 2)
        for_new = min(new_size, max(for_new, _LEAST_CHARS * len(new)))
        texts = iter([*clip_evenly(old, max(budget - for_new, _LEAST_CHARS * len(old))), *clip_evenly(new, for_new)])
        edited = [
            ToolResults(tuple(replace(result, text=next(texts)) for result in message.results))
            if isinstance(message, ToolResults)
            else message
            for message in self.shown
        ]
        first = next((index for index in places if edited[index] != self.shown[index]), None)
        if first is None:
            return False
        self.request.truncate(self._starts[first])
        del self.shown[first:], self._starts[first:]
        for message in edited[first:]:
            self.add(message)
        return True

    def _texts(self, places: list[int]) -> list[str]:
        messages = (self.shown[index] for index in places)
        return [result.text for each in messages if isinstance(each, ToolResults) for result in each.results]
