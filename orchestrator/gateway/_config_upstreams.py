"""The providers that one `[upstreams.NAME]` table stands for."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from earmark.orchestrator._budget.toml_file import TomlFile
from earmark.orchestrator._providers.access import asked_for, is_set_up, pointed_at
from earmark.orchestrator._providers.provider import Provider, check_url
from earmark.orchestrator._providers.registry import at_host
from earmark.orchestrator._wire import APIS

UPSTREAM_SETTINGS = (
    "models",
    "url",
    "key_variable",
    "like",
    "api",
    "region",
    "key_header",
    "price_list",
    "limit_field",
)
_COPIED = ("region", "key_header", "price_list", "limit_field")


def upstream_providers(
    file: TomlFile, where: tuple[str, ...], prefix: str, settings: dict[str, Any], known: Mapping[str, Provider]
) -> dict[str, Provider]:
    """One for each API that its host speaks, by prefix."""
    for name, value in settings.items():
        if not (isinstance(value, str) and value.strip()):
            raise file.error((*where, name), f"{name} must be text, in quotes.")
        settings[name] = value.strip() if name in ("url", "key_variable") else value.strip().lower()
    at = "url"
    try:
        url = check_url(settings["url"]) if "url" in settings else None
        at = "like" if "like" in settings else "api"
        providers = [_at(each, url) for each in _starting_from(prefix, settings, url, known)]
        at = "key_variable"
        changes = {"api_key": _key_in(settings[at])} if at in settings else {}
        providers = [_changed(each, changes) for each in providers]
        for at in filter(settings.__contains__, _COPIED):
            providers = [_changed(each, {at: settings[at]}) for each in providers]
    except ValueError as error:
        raise file.error((*where, at), str(error)) from None
    if not is_set_up(first := providers[0]):
        lacking = f"key; set {first.key_variable}, or name another key_variable" if first.default_url else "url"
        raise file.error(where, f"{prefix} has no {lacking}.")
    return {each.prefix: each for each in providers}


def _starting_from(
    prefix: str, settings: dict[str, Any], url: str | None, known: Mapping[str, Provider]
) -> list[Provider]:
    like, api = settings.get("like"), settings.get("api")
    if prefix in known:
        if like or api not in (None, known[prefix].wire_format):
            raise ValueError(f"{prefix} is a provider already; leave out like and api, or choose another name.")
        return at_host(prefix, known)
    if like and not api:
        if like not in known:
            raise ValueError(f"like must name a provider: {', '.join(known)}.")
        first, *others = at_host(like, known)
        renamed = [
            replace(each, prefix=prefix + each.prefix.removeprefix(like), same_host_as=prefix) for each in others
        ]
        return [replace(first, prefix=prefix, same_host_as=None), *renamed]
    if like or api not in APIS or not url:
        raise ValueError(
            f"{prefix} is not one of the providers {', '.join(known)}. "
            f'A new one needs a url and an api ({", ".join(APIS)}), or else a provider to copy, as in like = "openai".'
        )
    return [Provider(prefix=prefix, wire_format=api, url=url, url_path="/v1")]


def _at(provider: Provider, url: str | None) -> Provider:
    if url and not provider.url_path and (provider.default_url or "").endswith("/v1"):
        provider = replace(provider, url_path="/v1")
    if not url and provider.uses_sdk_environment:  # its URL variable is how clients find the gateway itself
        return replace(provider, url=provider.url or provider.default_url)
    return asked_for(pointed_at(provider, url) if url else provider)


def _changed(provider: Provider, changes: dict[str, Any]) -> Provider:
    if provider.wire_format != "openai-chat":  # no other API has a choice
        changes = {name: value for name, value in changes.items() if name != "limit_field"}
    return replace(provider, **changes)


def _key_in(variable: str) -> str:
    if not (key := os.environ.get(variable.removeprefix("$"), "").strip()):
        # The name is not shown, in case it is the key itself.
        raise ValueError("key_variable must name an environment variable that is set and holds the key.")
    return key
