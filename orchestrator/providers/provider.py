"""One host of models, and all that is true of it."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlsplit

from pydantic import JsonValue

from earmark.agents.errors import SetupError
from earmark.guards.amounts import Amount
from earmark.orchestrator.budget.money import to_pico
from earmark.orchestrator.budget.prices import Price
from earmark.orchestrator.providers.throttle import RateLimit
from earmark.orchestrator.wire import APIS

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

_PREFIX = re.compile(r"[a-z][a-z0-9_-]{0,39}")
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_HEADER = re.compile(r"[\w-]+", re.ASCII)


@dataclass(frozen=True, kw_only=True, eq=False)
class Provider:
    """A host of models, for `Runtime(providers=[...])` and `Gateway(providers=[...])`.

    Most hosts need only fields. For a quirk that no field covers, subclass it and override an `edit_` method.
    """

    prefix: str
    """What its models' names start with: `acme` serves `acme:NAME`. It replaces a built-in provider of that prefix."""
    wire_format: Literal["anthropic", "openai", "openai-chat"]
    """The API that it speaks: Anthropic's Messages, OpenAI's Responses, or Chat Completions."""
    same_host_as: str | None = None
    """The prefix of another API at this host. The two share a throttle, and entries in `clients=` and `prices=`."""

    url: str | None = None
    """The base URL, as its SDK would take it. On OpenAI's APIs it usually ends in `/v1`."""
    url_variable: str | None = None
    """The environment variable that gives the URL when `url` is not set."""
    default_url: str | None = None
    """The host's own URL, used when neither of those gives one. With it, `url` may name some other server."""
    api_key: str | None = field(default=None, repr=False)
    """The key for that URL."""
    key_variable: str | None = None
    """The environment variable that holds the key. It goes only to the host itself, or to `url_variable`'s URL."""
    key_header: str = "authorization"
    """The header that carries the key. `authorization` has `Bearer` before it, and any other the key alone."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    """More headers for every request."""
    uses_sdk_environment: bool = False
    """Wherever `key_variable` may go, a runtime also sends what else the SDK reads there, such as a project's id."""
    client: "AsyncAnthropic | AsyncOpenAI | None" = field(default=None, repr=False)
    """Your own SDK client, which then decides the URL, the key and the headers."""
    is_local: bool = False
    """Whether it is a server that you run. It needs no key, and a model that you give no price is free."""

    prices: Mapping[str, Price] = field(default_factory=dict)
    """By a model's name, without the prefix. They come before the price list."""
    price_list: str | None = None
    """The host's id in genai-prices, like `groq`. A model that has no price here or there is refused."""
    surcharge: Amount = 0
    """What the host adds to every token's price, as a fraction: `"0.05"` is 5%."""
    regional_surcharge: Amount = 0
    """What it adds for keeping a request in one region, as a fraction."""
    regional_subdomains: bool = False
    """Whether a subdomain of its own URL is a regional endpoint."""
    standard_tier: str | None = None
    """The `service_tier` to ask for when a request names none. Without it, the host is taken to have one tier."""
    flex_tier: str | None = None
    """A cheaper, slower `service_tier`, which a patient run uses for the models that have a price in it."""
    rate_limit: RateLimit | None = None
    """How fast it may be called, by all the runs of a runtime together."""

    limit_field: str | None = None
    """The field in which it honours the output limit. Only Chat Completions has a choice: `max_tokens`, the default
    for a host without tiers, or `max_completion_tokens`."""
    free_fields: Collection[str] = ()
    """Request fields of its own that add nothing to the bill. Any other unknown field needs a declared ceiling."""
    routes_cache: bool = False
    """Whether it takes OpenAI's `prompt_cache_key`, and breakpoints on the models that charge for cache writes."""
    counts_tokens: bool = False
    """Whether it has the API's token count endpoint."""

    def edit_request(self, fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Return a request's fields as the host needs them. The result is what is priced and sent.

        `fields` has all but the messages, the output limit and `stream`. Replace its values; don't change them inside.
        """
        return fields

    def edit_message(self, message: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Return one message of a request as the host needs it, before it is priced."""
        return message

    def edit_reply(self, body: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Return a reply's body in the API's usual form, before its text, tool calls and usage are read.

        For a stream, `body` is what its events add up to.
        """
        return body

    def edit_event(self, event: dict[str, JsonValue]) -> dict[str, JsonValue]:
        """Return one event of a stream in the API's usual form."""
        return event

    @staticmethod
    def built_in(prefix: str) -> "Provider":
        """The built-in provider of a prefix, to copy with `dataclasses.replace`."""
        from earmark.orchestrator.providers.built_in import BUILT_IN

        if prefix not in BUILT_IN:
            raise SetupError(f"The built-in providers are {', '.join(BUILT_IN)}, and not {prefix!r:.60}.")
        return BUILT_IN[prefix]

    def __post_init__(self) -> None:
        if not isinstance(self.prefix, str) or not _PREFIX.fullmatch(self.prefix) or self.prefix == "tool":
            raise SetupError(
                f"A prefix is a short lower-case word other than tool, like acme; not {self.prefix!r:.60}."
            )
        for is_wrong, problem in self._checks():
            if is_wrong:
                raise SetupError(f"The provider {self.prefix} {problem}.")
        for url in filter(None, (self.url, self.default_url)):
            check_url(url)
        for name in ("surcharge", "regional_surcharge"):
            if to_pico(getattr(self, name), name) > to_pico(1):
                raise SetupError(f"The {name} of {self.prefix} is a fraction, so 5% is '0.05'.")

    def _checks(self) -> list[tuple[object, str]]:
        if self.wire_format not in APIS:
            return [(True, f"needs a wire_format of {', '.join(APIS)}")]
        limit_keys, variables = APIS[self.wire_format].limit_keys, filter(None, (self.key_variable, self.url_variable))
        values = [(self.api_key or "").strip(), *self.headers.values()]
        return [
            (not (self.url or self.default_url or self.url_variable or self.client), "needs a url or a client"),
            (not all(map(_VARIABLE.fullmatch, variables)), "needs a variable's name; a key itself goes in api_key"),
            (not all(map(_HEADER.fullmatch, [self.key_header, *self.headers])), "has a header with an invalid name"),
            (not all(map(_is_printable, values)), "has a key or header with characters that none has; copy it again"),
            (not all(isinstance(each, Price) for each in self.prices.values()), "needs prices like Price('3', '15')"),
            (not isinstance(self.rate_limit, RateLimit | None), "needs a rate_limit like RateLimit(concurrent=4)"),
            (self.limit_field not in (None, *limit_keys), f"needs a limit_field of {' or '.join(limit_keys)}"),
            (isinstance(self.free_fields, str), "needs free_fields as a list of names"),
        ]


def base_url(provider: Provider) -> str:
    """Where its requests go, unless it has a client."""
    if not (url := provider.url or _from_environment(provider.url_variable) or provider.default_url):
        raise SetupError(f"There is no URL for {provider.prefix}; set {provider.url_variable}.")
    return APIS[provider.wire_format].base_url(check_url(url))


def is_own_url(provider: Provider, url: str) -> bool:
    """Whether the URL is the host's own, or on a subdomain of it."""
    if not (own := provider.default_url or provider.url):
        return False
    (scheme, host, port), (own_scheme, own_host, own_port) = _origin(url), _origin(own)
    return (scheme, port) == (own_scheme, own_port) and f".{host}".endswith(f".{own_host}")


def is_regional_url(provider: Provider, url: str) -> bool:
    own = provider.default_url or provider.url or ""
    return provider.regional_subdomains and is_own_url(provider, url) and _origin(url) != _origin(own)


def may_have_environment(provider: Provider, url: str) -> bool:
    """Whether the server at the URL may be sent the key, and the other secrets, that are set in the environment."""
    named = _from_environment(provider.url_variable)
    return is_own_url(provider, url) or bool(named and _origin(named) == _origin(url))


def key_for(provider: Provider, url: str) -> str:
    """Empty if there is none that the server at the URL may have."""
    if provider.api_key or not may_have_environment(provider, url):
        return (provider.api_key or "").strip()
    if not _is_printable(key := _from_environment(provider.key_variable)):
        raise SetupError(f"{provider.key_variable} holds characters that no key has; copy it again.")
    return key


def lacks_key(provider: Provider, url: str) -> bool:
    """A host that has a key variable needs a key. Another server that stands in for it may not."""
    needs_key = bool(provider.key_variable) and not provider.is_local
    return needs_key and is_own_url(provider, url) and not key_for(provider, url)


def is_set_up(provider: Provider) -> bool:
    """Whether someone has given it a client, a key, or a URL that may need none."""
    if provider.client is not None:
        return True
    named = provider.url or _from_environment(provider.url_variable)
    if provider.is_local and named in ("", provider.default_url):
        return False
    return bool(named or provider.default_url) and not lacks_key(provider, base_url(provider))


def pointed_at(provider: Provider, target: "str | AsyncAnthropic | AsyncOpenAI") -> Provider:
    """The provider, reached through another URL or client. Its key and headers don't follow it to another server."""
    if not isinstance(target, str):
        return replace(provider, client=target)
    known = provider.url or _from_environment(provider.url_variable) or provider.default_url or ""
    moved = replace(provider, url=check_url(target), default_url=provider.default_url or provider.url, client=None)
    return moved if _origin(known) == _origin(target) else replace(moved, api_key=None, headers={})


def check_url(url: str) -> str:
    scheme, host, port = _origin(url)
    if scheme not in ("http", "https") or not host or not port:
        raise SetupError("A base URL must start with http:// or https://, like http://127.0.0.1:8080/v1.")
    return url.strip()


def _origin(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url.strip())
        return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return "", "", 0


def _from_environment(variable: str | None) -> str:
    return os.environ.get(variable, "").strip() if variable else ""


def _is_printable(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isprintable()
