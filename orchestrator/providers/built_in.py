"""The providers that every runtime and gateway starts with."""

from dataclasses import replace

from earmark.orchestrator.providers.provider import Provider

ANTHROPIC = Provider(
    prefix="anthropic",
    wire_format="anthropic",
    default_url="https://api.anthropic.com",
    url_variable="ANTHROPIC_BASE_URL",
    key_variable="ANTHROPIC_API_KEY",
    uses_sdk_environment=True,
    price_list="anthropic",
    regional_surcharge="0.1",
    standard_tier="standard_only",
    counts_tokens=True,
)

OPENAI = Provider(
    prefix="openai",
    wire_format="openai",
    default_url="https://api.openai.com/v1",
    url_variable="OPENAI_BASE_URL",
    key_variable="OPENAI_API_KEY",
    uses_sdk_environment=True,
    price_list="openai",
    regional_surcharge="0.1",
    regional_subdomains=True,
    standard_tier="default",
    flex_tier="flex",
    routes_cache=True,
    counts_tokens=True,
)

OPENAI_CHAT = replace(OPENAI, prefix="openai-chat", wire_format="openai-chat", same_host_as="openai")

BUILT_IN = {provider.prefix: provider for provider in (ANTHROPIC, OPENAI, OPENAI_CHAT)}


def likely_prefix(model: str) -> str:
    """For advice on a name that lacks its prefix."""
    return (ANTHROPIC if "claude" in model.lower() else OPENAI).prefix
