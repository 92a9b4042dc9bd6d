"""The one path that every request to a provider takes."""

from functools import partial

from earmark.agents.messages import Reply, ToolCall
from earmark.orchestrator.budget.money import to_usd
from earmark.orchestrator.ledger import Row
from earmark.orchestrator.providers.failures import CallFailed, reported
from earmark.orchestrator.runtime.charge import Charge
from earmark.orchestrator.runtime.draft import Draft
from earmark.orchestrator.runtime.screening import Quote, screen
from earmark.orchestrator.wire.api import MISSHAPEN, ProviderSaid
from earmark.orchestrator.wire.encoding import Json


async def attempt(draft: Draft) -> Reply:
    """take the turn → bound and price → guards → hold → observer.reserving → send → settle → observer.settled"""
    scope, charge = draft.scope, None
    turn = scope.turn and await scope.turn.take(draft.holder, scope.path)
    try:
        quote = await draft.quote()
        route, request = draft.route, draft.request
        await screen(scope, draft.kind, route.name, quote, request, draft.failures)
        charge = Charge(scope, _row(draft, quote))
        await charge.announce()
        send = partial(route.transport.send, request, quote.limit, draft.sink)
        draft.answer = await charge.send(send, scope.chain.limits.call_timeout_s, route.throttle)
        _settle(draft, charge, draft.answer.body)
        charge.reply = _read(draft, charge.row, draft.answer.body)
        scope.steps += 1
        return charge.reply
    except BaseException as error:
        if charge:
            charge.fail(error)
        if isinstance(error, CallFailed) and error.reason == "rate_limited":
            draft.route.throttle.back_off(error.retry_after_s or scope.chain.limits.backoff_s)
        raise
    finally:
        if scope.turn and turn:
            scope.turn.release(turn)
        if charge:
            draft.spent += charge.row.charge
            await charge.report()


def _row(draft: Draft, quote: Quote) -> Row:
    route = draft.route
    draft.row = Row(
        draft.scope.shared.new_call_id(),
        draft.scope.identity,
        route.api.name,
        route.model,
        draft.kind,
        quote.hold,
        draft.failures,
        quote.input_bound,
        quote.limit,
        quote.declared,
        route.tariff.source,
    )
    return draft.row


def _settle(draft: Draft, charge: Charge, body: Json) -> None:
    """At the usage, if it tells the whole cost. Otherwise at the hold, or at the part that is known if that is more."""
    route, row = draft.route, charge.row
    row.usage = usage = route.api.usage(body)
    cost = route.cost(usage) if usage else None
    if cost is not None and not draft.request.terms.unmetered:
        charge.settle(cost, "measured")
    else:
        charge.settle(max(row.hold, (usage and route.cost(usage._replace(tier=None))) or 0), "assumed")
    if row.charge > row.hold or (usage and usage.input_tokens > row.input_bound and not row.declared):
        draft.scope.shared.widen(route, row)


def _read(draft: Draft, row: Row, body: Json) -> Reply:
    route = draft.route
    try:
        reply = route.api.reply(body)
        if not isinstance(reply.text, str) or not all(map(_is_well_formed, reply.tool_calls)):
            raise TypeError
    except ProviderSaid as said:
        raise reported(f"{route.name} failed", said.error) from None
    except MISSHAPEN:
        raise CallFailed(
            "provider_error", f"The reply of {route.name} is not in the form of {route.api.path}."
        ) from None
    reply.usage, reply.cost = row.usage, to_usd(draft.spent + row.charge)
    if row.usage and row.usage.output_tokens >= row.output_limit and route.api.hides_cut_offs(body):
        reply.finish, reply.items = "cut_off", []
    return reply


def _is_well_formed(call: ToolCall) -> bool:
    return isinstance(call.id, str) and isinstance(call.name, str) and isinstance(call.arguments, str)
