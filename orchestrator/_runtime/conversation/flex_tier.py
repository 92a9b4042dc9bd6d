"""Whether the next call of a patient run takes the provider's cheaper, slower tier."""

from earmark.orchestrator._runtime.conversation.timing import Timing
from earmark.orchestrator._runtime.conversation.transcript import Transcript
from earmark.orchestrator._runtime.state.branch import BranchState


def choose_tier(state: BranchState, transcript: Transcript, timing: Timing, *, may_flex: bool) -> float | None:
    """Returns the timeout of a call on the flex tier, or None for the standard one."""
    route = transcript.route
    if not route.flex_tier:
        state.run_state.note(f"{route.name} has no flex tier, so its calls were made at the standard price.")
    has_choice = may_flex and route.flex_tier and "service_tier" not in transcript.settings.extra_body
    timeout_s = timing.flex_timeout_s if has_choice else None
    if has_choice and not timeout_s:
        state.run_state.note("The deadline was too near for the flex tier, so calls took the standard one.")
    if (tier := route.flex_tier if timeout_s else None) != transcript.variant.tier:
        transcript.vary(transcript.variant._replace(tier=tier))
    return timeout_s
