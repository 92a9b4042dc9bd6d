"""Trying again. Each attempt has its own guards and its own hold."""

import asyncio
from typing import TYPE_CHECKING

from earmark.agents.messages import Reply
from earmark.orchestrator.providers.failures import MAX_RETRY_AFTER_S, CallFailed
from earmark.orchestrator.runtime.call.attempt import attempt
from earmark.orchestrator.runtime.call.draft import Draft

if TYPE_CHECKING:
    from tenacity import RetryCallState


async def retry(draft: Draft, first: CallFailed) -> Reply:
    """Attempt a call that has failed once until it succeeds, is refused, or fails for good.

    tenacity is entered only now, because it costs more than a whole attempt that succeeds.
    """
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
        return await attempt(draft)

    return await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(may_retry),
        stop=lambda _: draft.failures + 1 >= limits.max_attempts,
        wait=wait,
        sleep=pause,
        reraise=True,
    )(again)
