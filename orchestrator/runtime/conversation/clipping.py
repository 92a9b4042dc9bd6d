"""Choosing what to keep of tool results that don't fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from earmark.agents.messages import ToolResult, ToolResults
from earmark.agents.text import clip_evenly

_LEAST_CHARS = 200
"""What is kept of each result, however tight the fit."""
_WORTH_READING = 1_500


def clipped(
    turns: Sequence[ToolResults], chars: int, pointers: Mapping[str, str], *, spare_the_old: bool
) -> list[ToolResults]:
    """The results of each turn, with about `chars` fewer characters in all. A clipped one ends with its pointer."""
    old, new = ([result.text for turn in part for result in turn.results] for part in (turns[:-1], turns[-1:]))
    old_size, new_size = sum(map(len, old)), sum(map(len, new))
    budget = old_size + new_size - chars
    for_new = budget - old_size
    if not (spare_the_old and for_new >= _WORTH_READING):
        for_new = max(for_new, budget // 2)
    for_new = min(new_size, max(for_new, _LEAST_CHARS * len(new)))
    texts = iter([*clip_evenly(old, max(budget - for_new, _LEAST_CHARS * len(old))), *clip_evenly(new, for_new)])

    def shortened(result: ToolResult) -> ToolResult:
        text, pointer = next(texts), pointers.get(result.call_id, "")
        text = text if text.endswith(pointer) else text + pointer
        return replace(result, text=text) if len(text) < len(result.text) else result

    return [ToolResults(tuple(map(shortened, turn.results))) for turn in turns]
