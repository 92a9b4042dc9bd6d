"""The two guards that notice a stuck agent. Each can warn one step before it refuses."""

from collections.abc import Sequence
from dataclasses import dataclass

from earmark.guards._call import Call, Refusal
from earmark.guards._history import StepDigest

LONGEST_CYCLE = 8
_REWORDING_GRACE = 2
"""Rewording is an attempt to get further, so it is given more tries than repeating is."""


@dataclass(frozen=True, slots=True)
class PromptLoop:
    """Stop an agent whose turns repeat with the same results, reworded or in a cycle."""

    repeats: int

    def __call__(self, call: Call) -> Refusal | None:
        if call.is_write_up or not self._looping(call.turns, early=0):
            return None
        return Refusal(
            "prompt_loop",
            f"{call.agent} kept repeating its actions and getting the same results; "
            "check its tools, or declare the one that it waits on as polling.",
        )

    def warning(self, turns: Sequence[StepDigest]) -> str | None:
        if not self._looping(turns, early=1) or self._looping(turns, early=0):
            return None
        return (
            "You are repeating the same actions and getting the same results. "
            "Do something different or give your answer now: one more repeat will stop you."
        )

    def _looping(self, turns: Sequence[StepDigest], early: int) -> bool:
        if not turns or not turns[-1].repeated:
            return False
        exact_keys, fuzzy_keys = [turn.exact_key for turn in turns], [turn.fuzzy_key for turn in turns]
        for period in range(1, LONGEST_CYCLE + 1):
            length = max(self.repeats, (self.repeats - 1) * period) - early
            if _cycles(exact_keys, period, length) or _cycles(fuzzy_keys, period, length + _REWORDING_GRACE):
                return True
        return False


def _cycles(keys: list[int], period: int, length: int) -> bool:
    return length <= len(keys) and keys[-length:-period] == keys[period - length :]


@dataclass(frozen=True, slots=True)
class NoProgress:
    """Stop an agent for which nothing has moved for several steps."""

    limit: int

    def __call__(self, call: Call) -> Refusal | None:
        if call.idle_steps < self.limit or call.is_write_up:
            return None
        return Refusal(
            "no_progress",
            f"{call.agent} learned and changed nothing in {call.idle_steps} steps; "
            "narrow its task, or have its tools report progress.",
        )

    def warning(self, idle_steps: int) -> str | None:
        if idle_steps != self.limit - 1:
            return None
        return (
            f"Your last {idle_steps} steps brought nothing new. "
            "Do something different or give your answer now: one more such step will stop you."
        )
