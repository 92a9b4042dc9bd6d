"""A reply as its run's store keeps it, so that it is taken up again without being paid for twice."""

from collections.abc import Sequence
from typing import NamedTuple

from earmark.agents.messages import Reply
from earmark.agents.saving import from_saved, to_saved
from earmark.guards import Refusal
from earmark.orchestrator.runtime.resume.recorded_messages import RecordedMessages
from earmark.orchestrator.store.journal import Entry


class RecordedReply(NamedTuple):
    reply: Reply
    steps: int
    """The agent's steps with this one. Its tools' own calls count too, and are not replayed."""
    request: str
    """The mark of the request that it answered."""
    input_bound: int
    output_limit: int
    stop_reason: Refusal | None
    """Why it is a write-up, if it is one."""

    def entries(self, messages: RecordedMessages) -> Sequence[Entry]:
        why = self.stop_reason
        saved = {
            "reply": to_saved(self.reply),
            "steps": self.steps,
            "items": self.reply.items,
            "request": self.request,
            "bound": (self.input_bound, self.output_limit),
            "ending": why and (why.code, why.message),
        }
        return messages.entries("write-up" if why else "reply", saved)


def recall_reply(messages: RecordedMessages, *, skip_write_up: bool) -> RecordedReply | None:
    """The reply that this step has already paid for."""
    if not (saved := messages.recall("reply") or (not skip_write_up and messages.recall("write-up"))):
        return None
    reply = from_saved(saved["reply"])
    assert isinstance(reply, Reply)
    reply.items = saved["items"]
    input_bound, output_limit = saved["bound"]
    why = saved["ending"] and Refusal(*saved["ending"])
    return RecordedReply(reply, saved["steps"], saved["request"], input_bound, output_limit, why)
