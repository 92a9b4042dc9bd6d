"""How much of a shared budget one gateway call may hold for its output.

Many clients ask for the model's largest output limit, and then use a hundredth of it. A few such holds would take a
whole budget, and keep every other call waiting.
"""

from earmark.orchestrator._budget.money import Pico

_LONG_REPLY = 16_384
_USUAL_REPLY = 8_192


def output_share(free: Pico, per_output: Pico, *, is_alone: bool) -> Pico:
    """`free` is what a budget has left once the call's input is held. A call `is_alone` if nothing else is held."""
    if is_alone:
        return max(free // 2, min(free, _LONG_REPLY * per_output))
    return max(free // 8, min(free // 2, _USUAL_REPLY * per_output))


def unasked_share(free: Pico, per_output: Pico) -> Pico:
    """The most for a client that named no limit. A server error is charged the whole hold, so that stays small."""
    return max(free // 8, _LONG_REPLY * per_output)
