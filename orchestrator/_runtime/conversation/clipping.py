"""Choosing what to keep of tool results that don't fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from earmark.agents._messages import ToolResult, ToolResults
from earmark.agents._text import clip_evenly

_LEAST_CHARS = 200
"""What is kept of each result, however tight the fit."""
_WORTH_READING = 1_500
_ATTACHMENT_CHARS = 4_500
"""About as much text as costs the same as an image."""
_NO_ROOM = "[Its attachments are left out to make room.]"
REJECTED = "[Its attachments are left out, because they could not be sent to this model.]"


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


def without_oldest_attachments(
    turns: Mapping[int, ToolResults], chars: int, *, is_size_unknown: bool
) -> dict[int, ToolResults]:
    """The turns that are to lose their attachments: none, if clipping the text can well shed `chars`."""
    if not is_size_unknown and 2 * chars < sum(len(result.text) for turn in turns.values() for result in turn.results):
        return {}
    edits = {}
    for index, turn in turns.items():
        if chars > 0 and (files := turn.attachments):
            edits[index] = without_attachments(turn, _NO_ROOM)
            chars -= sum(max(_ATTACHMENT_CHARS, file.is_pdf * len(file.base64)) for file in files)
    return edits


def without_attachments(turn: ToolResults, why: str) -> ToolResults:
    def bare(result: ToolResult) -> ToolResult:
        return replace(result, text=f"{result.text}\n{why}", attachments=()) if result.attachments else result

    return ToolResults(tuple(map(bare, turn.results)))
