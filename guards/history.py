"""An agent's recent turns, digested once each so that judging a step never rereads the transcript."""

from collections.abc import Iterable
from enum import Flag, auto
from typing import NamedTuple

from earmark.guards import likeness

_TURNS_KEPT = 256
"""Enough for the longest cycle at the highest `max_repeats`."""
_WORDINGS_KEPT = 8


class Progress(Flag):
    """What moved. The first two are inferred from results; tools report the others."""

    NONE = 0
    NEW_RESULT = auto()
    NEW_TARGET = auto()
    FILES_CHANGED = auto()
    TESTS_IMPROVED = auto()
    ERRORS_CHANGED = auto()
    CONTEXT_CHANGED = auto()
    OBJECTIVE_COMPLETED = auto()


_NONE, _NEW_RESULT, _NEW_TARGET = Progress.NONE, Progress.NEW_RESULT, Progress.NEW_TARGET


class Action(NamedTuple):
    """One tool call with its result."""

    tool: str
    arguments: str
    result: str
    failed: bool = False
    reported: Progress = _NONE


class Turn(NamedTuple):
    """The digest of one reply's tool calls and their results."""

    tools: tuple[str, ...]
    exact: int
    """Equal for turns that differ only in ids, times and the spelling of JSON."""
    gist: int
    """Equal also for turns that reword one another."""
    repeated: bool
    """Whether every action in it had been taken before, with the same result."""


class History:
    """Tells new work from old. Recording a turn costs the size of that turn, whatever came before."""

    __slots__ = ("_gists", "_lines", "_results", "_wordings", "idle_steps", "progress", "turns")

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.idle_steps = 0
        self.progress = _NONE
        self._results: dict[int, tuple[str, str, int]] = {}  # each result's first tool, arguments and key
        self._gists: dict[int, int] = {}  # of each action with its result; an action alone is here to mark it as tried
        self._lines: set[int] | None = None
        self._wordings: dict[int, list[tuple[frozenset[str], int]]] | None = None

    def record(self, actions: Iterable[Action]) -> None:
        """Add a turn. One without actions, such as a turn of polling, counts neither for nor against the agent."""
        tools, exact, gist, repeated, progress = [], 0, 0, True, _NONE
        for action in actions:
            key, its_gist, seen, moved = self._digest(action)
            if action.reported is not _NONE:
                moved |= action.reported
                self.turns.clear()
            tools.append(action.tool)
            # Sums, because the order of concurrent calls means nothing.
            exact, gist = (exact + key, gist + its_gist) if exact else (key, its_gist)
            repeated &= seen
            progress = moved if progress is _NONE else progress | moved
        if not tools:
            return
        if len(self.turns) == 2 * _TURNS_KEPT:
            self.turns = self.turns[_TURNS_KEPT:]
        self.turns.append(Turn(tuple(tools), exact, gist, repeated))
        self.progress = progress
        self.idle_steps = self.idle_steps + 1 if progress is _NONE else 0

    def _digest(self, action: Action) -> tuple[int, int, bool, Progress]:
        """The action's exact key, its gist, whether it is a repeat, and what it moved."""
        text = likeness.steady(action.result)
        asked, answer = hash((action.tool, likeness.canonical(action.arguments))), hash(text)
        key = hash((asked, answer))
        if key in self._gists:
            return key, self._gists[key], True, _NONE
        self._gists[key] = key
        asked_before = asked in self._gists
        self._gists[asked] = 0
        if answer not in self._results:
            self._results[answer] = (action.tool, action.arguments, key)
            return key, key, False, _NEW_RESULT if self._adds_lines(text) or asked_before else _NONE
        if not action.failed and likeness.is_receipt(text):
            return key, key, False, _NEW_TARGET
        gist = self._gists[key] = self._gist(action, answer, key, wordy=len(text) > likeness.BRIEF)
        informative = gist == key and len(text) <= likeness.BRIEF and not (action.failed or likeness.is_failure(text))
        return key, gist, gist != key, _NEW_TARGET if informative else _NONE

    def _adds_lines(self, text: str) -> bool:
        """A window moved over text already read differs only in its header and footer."""
        if "\n" not in text:
            return True
        lines = set(map(hash, text.splitlines()))
        self._lines = self._lines or set()
        new = len(lines - self._lines)
        self._lines |= lines
        return new > 2 or 4 * new >= len(lines)

    def _gist(self, action: Action, answer: int, key: int, *, wordy: bool) -> int:
        """The gist of an earlier action that this one rewords, or else its own key."""
        target, words = likeness.split(action.arguments)
        self._wordings = self._wordings or {}
        wordings = self._wordings.setdefault(hash((action.tool, target, answer)), [])
        first_tool, first_arguments, first_key = self._results[answer]
        if not wordings and first_tool == action.tool:
            first_target, first_words = likeness.split(first_arguments)
            if first_target == target:
                wordings.append((first_words, first_key))
        gist = next((gist for others, gist in reversed(wordings) if wordy or likeness.overlap(words, others)), key)
        wordings[:] = [*wordings[-_WORDINGS_KEPT:], (words, gist)]
        return gist
