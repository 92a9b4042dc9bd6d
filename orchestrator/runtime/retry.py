"""Trying again. Each attempt has its own guards and its own hold."""

import asyncio
from typing import TYPE_CHECKING

from earmark.agents.errors import Stopped
from earmark.agents.messages import Reply
from earmark.orchestrator.budget.money import to_usd
from earmark.orchestrator.providers.failures import MAX_RETRY_AFTER_S, CallFailed
from earmark.orchestrator.runtime.attempt import attempt
from earmark.orchestrator.runtime.draft import Draft
from earmark.orchestrator.runtime.scope import Scope

if TYPE_CHECKING:
    from tenacity import RetryCallState


async def persist(draft: Draft) -> Reply:
    """Attempt the call until it succeeds, is refused, or fails for good."""
    try:
        try:
            reply = await attempt(draft)
        except CallFailed as failure:
            reply = await _retry(draft, failure)
    except Stopped as stop:
        stop.spent = to_usd(draft.spent)
        raise
    note_success(draft.scope)
    return reply


def note_retry(scope: Scope) -> None:
    scope.retries += 1
    scope.shared.retries += 1


def note_success(scope: Scope) -> None:
    if scope.retries:
        scope.retries -= 1
    if scope.shared.retries:
        scope.shared.retries -= 1


async def _retry(draft: Draft, first: CallFailed) -> Reply:
    """tenacity is entered only now, because it costs more than a whole attempt that succeeds."""
    import tenacity

    scope, limits = draft.scope, draft.scope.chain.limits
    backoff = tenacity.wait_exponential(limits.backoff_s, MAX_RETRY_AFTER_S / 2) + tenacity.wait_random(
        0, limits.backoff_s
    )
    unseen = [first]

    def may_retry(error: BaseException) -> bool:
        return isinstance(error, CallFailed) and error.retryable and not draft.delivered

    def wait(state: "RetryCallState") -> float:
        asked = getattr(state.outcome and state.outcome.exception(), "retry_after_s", None)
        return backoff(state) if asked is None else asked

    async def pause(seconds: float) -> None:
        with scope.interruptible():
            await asyncio.sleep(seconds)

    async def again() -> Reply:
        if unseen:
            raise unseen.pop()
        draft.failures += 1
        try:
            return await attempt(draft)
        finally:
            note_retry(scope)

    return await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(may_retry),
        stop=lambda _: draft.failures + 1 >= limits.max_attempts,
        wait=wait,
        sleep=pause,
        reraise=True,
    )(again)
