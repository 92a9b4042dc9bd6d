"""A reply as its run's store keeps it, and taking it up again without paying twice."""

from collections.abc import Sequence

from earmark.agents.messages import Reply
from earmark.agents.saving import from_saved, to_saved
from earmark.guards import Refusal
from earmark.orchestrator.runtime.conversation.agent_call import AgentCall
from earmark.orchestrator.runtime.conversation.transcript import Transcript
from earmark.orchestrator.runtime.resume.recorded_messages import RecordedMessages
from earmark.orchestrator.runtime.state.branch import BranchState
from earmark.orchestrator.store.journal import Entry


def entries(recorded: RecordedMessages, call: AgentCall, reply: Reply) -> Sequence[Entry]:
    row, ending = call.row, call.stop_reason
    assert row
    saved = {
        "reply": to_saved(reply),
        "steps": call.state.steps + 1,  # its tools' own calls count too, and are not replayed
        "items": reply.items,
        "request": call.transcript.mark,
        "bound": (row.input_bound, row.output_limit),
        "ending": ending and (ending.code, ending.message),
    }
    return recorded.entries("write-up" if ending else "reply", saved)


def recall(recorded: RecordedMessages, transcript: Transcript, state: BranchState) -> Reply | None:
    """Add the reply that this step has already paid for. A write-up is passed over if there is now money to go on."""
    has_more_money = state.run_state.recovery and state.run_state.recovery.extra and not state.has_own_share
    if not (saved := recorded.recall("reply") or (not has_more_money and recorded.recall("write-up"))):
        return None
    reply = from_saved(saved["reply"])
    assert isinstance(reply, Reply)
    recorded.append(reply)
    if saved["request"] == transcript.mark:  # the very same request, so its thinking and its usage still hold
        reply.items = saved["items"]
        transcript.add_fresh(reply, *saved["bound"])
    else:
        transcript.add(reply)
        transcript.last = reply
    state.steps = max(state.steps + 1, saved["steps"])
    state.stop_reason = state.stop_reason or (saved["ending"] and Refusal(*saved["ending"]))
    return reply
