"""A reply as its run's store keeps it, and taking it up again without paying twice."""

from collections.abc import Sequence

from earmark.agents.messages import Reply
from earmark.agents.saving import from_saved, to_saved
from earmark.guards import Refusal
from earmark.orchestrator.runtime.resume.tape import Tape
from earmark.orchestrator.runtime.talk.fit import Fit
from earmark.orchestrator.runtime.talk.transcript import Transcript
from earmark.orchestrator.runtime.tree.scope import Scope
from earmark.orchestrator.store.journal import Entry


def entries(tape: Tape, fit: Fit, reply: Reply) -> Sequence[Entry]:
    row, ending = fit.row, fit.ending
    assert row
    saved = {
        "reply": to_saved(reply),
        "steps": fit.scope.steps + 1,  # its tools' own calls count too, and are not replayed
        "items": reply.items,
        "request": fit.transcript.mark,
        "bound": (row.input_bound, row.output_limit),
        "ending": ending and (ending.code, ending.message),
    }
    return tape.entries("write-up" if ending else "reply", saved)


def recall(tape: Tape, transcript: Transcript, scope: Scope) -> Reply | None:
    """Add the reply that this step has already paid for. A write-up is passed over if there is now money to go on."""
    has_more_money = scope.shared.recovery and scope.shared.recovery.extra and not scope.has_own_share
    if not (saved := tape.recall("reply") or (not has_more_money and tape.recall("write-up"))):
        return None
    reply = from_saved(saved["reply"])
    assert isinstance(reply, Reply)
    tape.append(reply)
    if saved["request"] == transcript.mark:  # the very same request, so its thinking and its usage still hold
        reply.items = saved["items"]
        transcript.add_fresh(reply, *saved["bound"])
    else:
        transcript.add(reply)
        transcript.last = reply
    scope.steps = max(scope.steps + 1, saved["steps"])
    scope.ending = scope.ending or (saved["ending"] and Refusal(*saved["ending"]))
    return reply
