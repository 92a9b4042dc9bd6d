"""One model: how to reach it, and the most that a request to it can cost."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from earmark.agents.errors import SetupError
from earmark.agents.host import Settings
from earmark.agents.messages import Reply, ToolCall, Usage
from earmark.guards import Refusal
from earmark.orchestrator.budget.money import Pico
from earmark.orchestrator.budget.prices import Rates, Tariff, surcharged
from earmark.orchestrator.providers.failures import CallFailed, reported
from earmark.orchestrator.providers.throttle import Throttle
from earmark.orchestrator.providers.transport import Transport
from earmark.orchestrator.wire.api import SHAPE_ERRORS, Api, ErrorInReply, PrefixVariant
from earmark.orchestrator.wire.billing_facts import LONG_WRITES, BillingFacts
from earmark.orchestrator.wire.dialect import Dialect
from earmark.orchestrator.wire.encoding import Json, encode
from earmark.orchestrator.wire.request import Request, RequestPrefix, check_unmanaged
from earmark.orchestrator.wire.usage import is_plausible


@dataclass(eq=False, kw_only=True)
class Route:
    name: str
    """With its prefix, like `openai:gpt-6-luna`."""
    provider: str
    """The prefix."""
    model: str
    dialect: Dialect
    api: Api = field(init=False)
    transport: Transport
    throttle: Throttle
    tariff: Tariff
    unpriced: Refusal | None = None
    regional_surcharge: Pico = 0
    """For each dollar."""
    is_regional: bool = False
    """The endpoint itself is a regional one."""
    countable: bool = True
    via_gateway: bool = False
    largest_output: int
    flex_tier: str | None = None
    _prefixes: WeakKeyDictionary[Settings, dict[PrefixVariant, RequestPrefix]] = field(
        default_factory=WeakKeyDictionary
    )

    def __post_init__(self) -> None:
        self.api = self.dialect.api

    def request_prefix(self, settings: Settings, variant: PrefixVariant) -> RequestPrefix:
        if (prefixes := self._prefixes.get(settings)) is None:
            prefixes = self._prefixes[settings] = {}
        if variant not in prefixes:
            prefixes[variant] = self._build_prefix(settings, variant)
        return prefixes[variant]

    def _build_prefix(self, settings: Settings, variant: PrefixVariant) -> RequestPrefix:
        fields, opening = self.api.fields(self.model, settings, variant), self.api.opening(settings)
        if self.dialect.takes_cache_markers:
            self.api.add_caching(fields, opening, variant)
        if variant.tier:
            fields["service_tier"] = variant.tier
        check_unmanaged(self.api, settings.extra_body, "extra_body")
        if "n" in settings.extra_body:
            raise SetupError("extra_body can't set n, which Earmark sets itself.")
        for name, value in settings.extra_body.items():
            if isinstance(value, dict) and isinstance(fields.get(name), dict):
                fields[name] = fields[name] | value
            elif name != "tool_choice" or not variant.tools_off:
                fields[name] = value
        try:
            prefix = RequestPrefix(self.dialect, fields)
        except SetupError:
            raise
        except SHAPE_ERRORS as error:
            raise SetupError(f"hosted_tools or extra_body is not in the format of {self.api.path}.") from error
        edit = self.dialect.edit_message
        prefix.opening = tuple(encode(edit(item) if edit else item) for item in opening)
        return prefix

    def refusal(self, request: Request, *, declared: bool) -> Refusal | None:
        """Why the request has no provable price, if it has none."""
        billing = request.billing
        if self.unpriced:
            return self.unpriced
        if billing.tier not in self.tariff.tiers:
            message = f"{self.name} has no known price for the tier {billing.tier!r:.40}; use its standard tier."
            return Refusal("unknown_model_pricing", message)
        if billing.unbounded and not declared:
            message = (
                f"There is no bound on the cost of {billing.unbounded}; drop it, or declare a ceiling for the call."
            )
            return Refusal("unbounded_cost", message)
        if request.is_opaque and not (declared or self.tariff.context_window):
            message = f"{self.name} can't count a file; give its Price a context_window, or declare a ceiling."
            return Refusal("unbounded_cost", message)
        return None

    def input_bound(self, request: Request) -> int:
        if request.is_opaque:
            return max(request.bound, self.tariff.largest_prompt or 0)
        return request.bound

    def highest_rates(self, billing: BillingFacts, input_bound: int) -> tuple[Pico, Pico]:
        """The highest rates that can apply to a token of input, and to a token of the output limit."""
        rates = self.tariff.rates(None, input_bound)
        if billing.tier and billing.tier in self.tariff.tiers:  # the provider may fall back to its standard tier
            rates = Rates(*map(max, rates, self.tariff.rates(billing.tier, input_bound)))
        written = rates.long_cache_write if billing.cache == LONG_WRITES else rates.cache_write if billing.cache else 0
        per_input, per_output = max(rates.input, rates.cache_read, written), rates.output * billing.choices
        if self.is_regional or billing.regional:
            return surcharged(per_input, self.regional_surcharge), surcharged(per_output, self.regional_surcharge)
        return per_input, per_output

    def read(self, request: Request, limit: int, body: Json) -> tuple[Usage | None, bool, Reply | CallFailed]:
        """The reported usage, whether it can be the whole, and the reply or what is wrong with it."""
        if edit := self.dialect.edit_reply:
            body = edit(body)
        usage, reply = self.api.usage(body), self._reply(body)
        if usage is None:
            return None, False, reply
        if isinstance(reply, CallFailed):
            return usage, is_plausible(usage, request, body, None), reply
        if usage.output_tokens >= limit and self.api.hides_cut_offs(body):
            reply.finish, reply.items = "cut_off", ()
        return usage, is_plausible(usage, request, body, reply), reply

    def _reply(self, body: Json) -> Reply | CallFailed:
        try:
            reply = self.api.reply(body)
            if isinstance(reply.text, str) and all(map(_is_well_formed, reply.tool_calls)):
                return reply
        except ErrorInReply as said:
            return reported(f"{self.name} failed", said.error)
        except SHAPE_ERRORS:
            pass
        return CallFailed("provider_error", f"The reply of {self.name} is not in the form of {self.api.path}.")

    def rates(self, usage: Usage) -> Rates:
        """What the provider charges for this usage, taking a tier that has no known price as the standard one."""
        rates = self.tariff.rates(usage.tier if usage.tier in self.tariff.tiers else None, usage.input_tokens)
        return rates.surcharged(self.regional_surcharge) if self.is_regional or usage.regional else rates

    def knows_tier(self, usage: Usage) -> bool:
        return usage.tier in self.tariff.tiers or self.dialect.standard_tier in (None, usage.tier)


def _is_well_formed(call: ToolCall) -> bool:
    return isinstance(call.id, str) and isinstance(call.name, str) and isinstance(call.arguments, str)
