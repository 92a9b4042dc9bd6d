"""What can be done for a call that doesn't fit or that failed. Each returns the transcript to try again with."""

from collections.abc import Sequence
from dataclasses import replace

from earmark.agents.callbacks import off_loop
from earmark.agents.errors import RunNotPermitted, SetupError, Stopped
from earmark.agents.host import Model
from earmark.agents.messages import Message, Reply, User
from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico, shown, to_pico, to_usd
from earmark.orchestrator.policy import Shortfall, SkipOptional, Stop, Summarize, SwitchModel, TopUp, Wait
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.runtime.attempt.retry import attempt_with_retries
from earmark.orchestrator.runtime.conversation.agent_call import AgentCall, CallDoesNotFit
from earmark.orchestrator.runtime.conversation.transcript import Transcript
from earmark.orchestrator.runtime.resume.recorded_messages import RecordedMessages
from earmark.orchestrator.runtime.state.branch import BranchState

_SUMMARY, _MODEL = "summary", "model"
_SUMMARIZE = (
    "Tools are off for this reply. Summarize the conversation and your work so far, so that you can carry on from the "
    "summary alone: keep every fact, source and decision that matters, and say what is left to do."
)


def for_failure(state: BranchState, transcript: Transcript, stop: Stopped, may_clip: bool) -> Transcript | None:
    """A smaller call, or one to the next fallback model."""
    size = transcript.request.size
    too_long = may_clip and stop.reason == "context_window_exceeded"
    if too_long and transcript.clip_results(size * 2 // 5, spare_the_old=False):
        shed = size - transcript.request.size
        state.adapted("clipped_tool_results", f"by {shed:,} bytes, because the provider found it too long")
        return transcript
    is_unwell = (isinstance(stop, CallFailed) and not stop.is_refusal) or stop.reason == "retry_storm"
    if not (is_unwell and transcript.fallbacks):
        return None
    model, *transcript.fallbacks = transcript.fallbacks
    state.forget_retries()
    return _switch(state, transcript, model, "fell_back", f"after {stop.reason}")


async def for_shortage(
    state: BranchState, transcript: Transcript, short: CallDoesNotFit, messages: Sequence[Message]
) -> Transcript | None:
    """What the sponsor can find, or else what the application's policy decides."""
    top_up_source = state.top_up_source if short.of == "money" else None
    lacking, shortfall = short.needed - (state.account.available or 0), _shortfall(state, transcript, short)
    if (
        top_up_source
        and top_up_source.rebalances
        and shortfall.progressing
        and await top_up_source.rebalance(state, lacking)
    ):
        return transcript
    if (policy := state.settings.policy) is None:
        return None
    async with state.run_state.policy_lock:
        decision: object = await off_loop(policy, shortfall)
    match decision:
        case None:
            return None
        case Summarize():
            return await _summarize(state, transcript, decision, messages)
        case SwitchModel(model):
            if state.settings.routes[model] is transcript.route:
                return None
            if (
                isinstance(messages, RecordedMessages)
                and isinstance(model, str)
                and not state.settings.routes[model].unpriced
            ):
                messages.record(_MODEL, model)
            return _switch(state, transcript, model, "switched_model", f"being short of {short.of}")
        case SkipOptional():
            return transcript if top_up_source and await top_up_source.skip_optional(state, lacking) else None
        case TopUp(usd):
            return transcript if await _top_up(state, to_pico(usd, "top-up")) else None
        case Wait():
            raise state.refuse(state.wait_for(shortfall))
        case Stop():
            state.adapted("stopped", f"the policy ended it, being short of {short.of}")
            full = Refusal("context_window_exceeded", f"The prompt of {state.path} outgrew the context window.")
            raise state.refuse(state.short_of(short.needed, "carrying on") if short.of == "money" else full)
    raise SetupError(f"A policy returns a decision or None, not a {type(decision).__name__}.")


def replayed(state: BranchState, transcript: Transcript, recorded: RecordedMessages) -> Transcript:
    """The transcript as the remedies that were recorded at this step left it."""
    if summary := recorded.recall(_SUMMARY):
        state.count_step()
        transcript = _summarized(transcript, recorded, summary)
    if model := recorded.recall(_MODEL):
        transcript = transcript.remade(state.settings.routes[model], transcript.shown)
    return transcript


def _summarized(transcript: Transcript, messages: Sequence[Message], summary: str) -> Transcript:
    task = next(message for message in reversed(messages) if isinstance(message, User))
    return transcript.remade(transcript.route, [task, User(f"Your notes so far:\n{summary}")])


def _shortfall(state: BranchState, transcript: Transcript, short: CallDoesNotFit) -> Shortfall:
    return Shortfall(
        of=short.of,
        run_id=state.run_id,
        agent=state.path,
        role=state.role,
        model=transcript.route.name,
        step=state.steps,
        input_tokens=transcript.request.likely,
        needed=to_usd(short.needed),
        left=state.available,
        progressing=bool(state.history.turns) and not state.history.idle_steps,
        tried=tuple(dict.fromkeys(adaptation.kind for adaptation in state.adaptations)),
    )


def _switch(state: BranchState, old: Transcript, model: Model, kind: str, why: str) -> Transcript:
    new = old.remade(state.settings.routes[model], old.shown)
    new.vary(old.variant)
    state.adapted(kind, f"from {old.route.name} to {new.route.name}, {why}")
    return new


async def _summarize(
    state: BranchState, old: Transcript, decision: Summarize, messages: Sequence[Message]
) -> Transcript | None:
    if len(old.shown) < 3:
        return None
    limit = decision.max_tokens or old.settings.max_tokens
    asked = replace(
        old.settings, schema=None, cache=False, max_tokens=limit, min_tokens=min(limit, old.settings.min_tokens)
    )
    asking = Transcript(state.settings.routes[decision.model] if decision.model else old.route, asked, old.shown)
    asking.conclude(_SUMMARIZE)
    call = AgentCall(state, asking)
    if isinstance(recorded := messages, RecordedMessages):
        call.record = lambda reply: recorded.entries(_SUMMARY, reply.text) if _is_usable(reply) else ()
    try:
        summary = await attempt_with_retries(call)
    except (CallFailed, RunNotPermitted):
        return None
    if not _is_usable(summary):
        return None
    new = _summarized(old, messages, summary.text)
    state.adapted("summarized", f"from {old.request.size:,} to {new.request.size:,} bytes, for {shown(call.spent)}")
    return new


def _is_usable(summary: Reply) -> bool:
    return summary.finish == "complete" and bool(summary.text.strip())


async def _top_up(state: BranchState, amount: Pico) -> bool:
    run = state.run_state
    if run.journal and (refusal := await run.journal.grow(amount)):
        state.refuse(refusal)
        return False
    state.raise_cap(amount)
    return amount > 0
