"""What can be done for a call that doesn't fit or that failed. Each returns the transcript to try again with."""

from collections.abc import Sequence
from dataclasses import replace

from earmark.agents.branch import Model
from earmark.agents.callbacks import off_loop
from earmark.agents.errors import RunNotPermitted, SetupError, Stopped
from earmark.agents.messages import Message, Reply, User
from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico, shown, to_pico, to_usd
from earmark.orchestrator.policy import Shortfall, SkipOptional, Stop, Summarize, SwitchModel, TopUp, Wait
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.runtime.call.attempt import attempt
from earmark.orchestrator.runtime.call.retry import retry
from earmark.orchestrator.runtime.resume.tape import Tape
from earmark.orchestrator.runtime.talk.fit import Fit, Short
from earmark.orchestrator.runtime.talk.transcript import Transcript
from earmark.orchestrator.runtime.tree.scope import Scope

_SUMMARY, _MODEL = "summary", "model"
_SUMMARIZE = (
    "Tools are off for this reply. Summarize the conversation and your work so far, so that you can carry on from the "
    "summary alone: keep every fact, source and decision that matters, and say what is left to do."
)


def for_failure(scope: Scope, transcript: Transcript, stop: Stopped, may_clip: bool) -> Transcript | None:
    """A smaller call, or one to the next fallback model."""
    size = transcript.request.size
    too_long = may_clip and stop.reason == "context_window_exceeded"
    if too_long and transcript.clip_results(size * 2 // 5, spare_the_old=False):
        shed = size - transcript.request.size
        scope.adapted("clipped_tool_results", f"by {shed:,} bytes, because the provider found it too long")
        return transcript
    is_unwell = (isinstance(stop, CallFailed) and not stop.is_refusal) or stop.reason == "retry_storm"
    if not (is_unwell and transcript.fallbacks):
        return None
    model, *transcript.fallbacks = transcript.fallbacks
    scope.retries = 0
    return _switch(scope, transcript, model, "fell_back", f"after {stop.reason}")


async def for_shortage(
    scope: Scope, transcript: Transcript, short: Short, messages: Sequence[Message]
) -> Transcript | None:
    """What the sponsor can find, or else what the application's policy decides."""
    sponsor = scope.sponsor if short.of == "money" else None
    lacking, shortfall = short.needed - (scope.account.available or 0), _shortfall(scope, transcript, short)
    if sponsor and sponsor.rebalances and shortfall.progressing and await sponsor.rebalance(scope, lacking):
        return transcript
    if (policy := scope.shared.policy) is None:
        return None
    async with scope.shared.asking:
        decision: object = await off_loop(policy, shortfall)
    match decision:
        case None:
            return None
        case Summarize():
            return await _summarize(scope, transcript, decision, messages)
        case SwitchModel(model):
            if scope.shared.routes[model] is transcript.route:
                return None
            if isinstance(messages, Tape) and isinstance(model, str) and not scope.shared.routes[model].unpriced:
                messages.record(_MODEL, model)
            return _switch(scope, transcript, model, "switched_model", f"being short of {short.of}")
        case SkipOptional():
            return transcript if sponsor and await sponsor.skip_optional(scope, lacking) else None
        case TopUp(usd):
            return transcript if await _top_up(scope, to_pico(usd, "top-up")) else None
        case Wait():
            raise scope.refuse(scope.wait_for(shortfall))
        case Stop():
            scope.adapted("stopped", f"the policy ended it, being short of {short.of}")
            full = Refusal("context_window_exceeded", f"The prompt of {scope.path} outgrew the context window.")
            raise scope.refuse(scope.short_of(short.needed, "carrying on") if short.of == "money" else full)
    raise SetupError(f"A policy returns a decision or None, not a {type(decision).__name__}.")


def replayed(scope: Scope, transcript: Transcript, tape: Tape) -> Transcript:
    """The transcript as the remedies that were recorded at this step left it."""
    if summary := tape.recall(_SUMMARY):
        scope.steps += 1
        transcript = _summarized(transcript, tape, summary)
    if model := tape.recall(_MODEL):
        transcript = transcript.remade(scope.shared.routes[model], transcript.shown)
    return transcript


def _summarized(transcript: Transcript, messages: Sequence[Message], summary: str) -> Transcript:
    task = next(message for message in reversed(messages) if isinstance(message, User))
    return transcript.remade(transcript.route, [task, User(f"Your notes so far:\n{summary}")])


def _shortfall(scope: Scope, transcript: Transcript, short: Short) -> Shortfall:
    return Shortfall(
        of=short.of,
        run_id=scope.run_id,
        agent=scope.path,
        role=scope.role,
        model=transcript.route.name,
        step=scope.steps,
        input_tokens=transcript.request.likely,
        needed=to_usd(short.needed),
        left=scope.available,
        progressing=bool(scope.history.turns) and not scope.history.idle_steps,
        tried=tuple(dict.fromkeys(adaptation.kind for adaptation in scope.adaptations)),
    )


def _switch(scope: Scope, old: Transcript, model: Model, kind: str, why: str) -> Transcript:
    new = old.remade(scope.shared.routes[model], old.shown)
    new.vary(old.variant)
    scope.adapted(kind, f"from {old.route.name} to {new.route.name}, {why}")
    return new


async def _summarize(
    scope: Scope, old: Transcript, decision: Summarize, messages: Sequence[Message]
) -> Transcript | None:
    if len(old.shown) < 3:
        return None
    limit = decision.max_tokens or old.settings.max_tokens
    asked = replace(
        old.settings, schema=None, cache=False, max_tokens=limit, min_tokens=min(limit, old.settings.min_tokens)
    )
    asking = Transcript(scope.shared.routes[decision.model] if decision.model else old.route, asked, old.shown)
    asking.conclude(_SUMMARIZE)
    fit = Fit(scope, asking)
    if isinstance(tape := messages, Tape):
        fit.record = lambda reply: tape.entries(_SUMMARY, reply.text) if _is_usable(reply) else ()
    try:
        try:
            summary = await attempt(fit)
        except CallFailed as failure:
            summary = await retry(fit, failure)
    except (CallFailed, RunNotPermitted):
        return None
    if not _is_usable(summary):
        return None
    new = _summarized(old, messages, summary.text)
    scope.adapted("summarized", f"from {old.request.size:,} to {new.request.size:,} bytes, for {shown(fit.spent)}")
    return new


def _is_usable(summary: Reply) -> bool:
    return summary.finish == "complete" and bool(summary.text.strip())


async def _top_up(scope: Scope, amount: Pico) -> bool:
    run = scope.shared
    if run.journal and (refusal := await run.journal.grow(amount)):
        scope.refuse(refusal)
        return False
    scope.add_funds(amount)
    return amount > 0
