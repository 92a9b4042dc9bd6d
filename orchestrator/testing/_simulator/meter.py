"""What a request and its reply consume."""

from earmark.orchestrator.testing._script import Fault, Say
from earmark.orchestrator.testing._simulator import tokens
from earmark.orchestrator.testing._simulator.api import Request
from earmark.orchestrator.testing._simulator.billing import BilledUsage
from earmark.orchestrator.testing._simulator.cache import CacheUse
from earmark.orchestrator.testing._simulator.reply import Reply


def is_billed(fault: Fault | None) -> bool:
    """Pessimistic: only a status that proves the model never ran is free."""
    if fault is None or not isinstance(fault.kind, int):
        return True
    return not (fault.kind in (503, 529) or (400 <= fault.kind < 500 and fault.kind != 408))


def measure(request: Request, say: Say, reply: Reply, use: CacheUse) -> BilledUsage:
    searches = int(request.searches)
    size = request.transcript.tokens + searches * tokens.SEARCH_RESULTS
    if say.input_tokens is not None:
        size = say.input_tokens
    read_end, long_end, short_end = (min(end, size) for end in use)
    return BilledUsage(
        input=size,
        cache_read=read_end,
        long_write=long_end - read_end,
        short_write=short_end - long_end,
        output=reply.output_tokens * request.choices,
        thinking=reply.thinking_tokens * request.choices,
        searches=searches,
        tier=request.tier,
    )
