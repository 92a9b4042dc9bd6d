"""The providers of one runtime or gateway, and the model names that they serve."""

import re
from collections.abc import Iterable, Mapping

from earmark.agents._errors import SetupError
from earmark.orchestrator._providers.built_in import BUILT_IN, likely_prefix
from earmark.orchestrator._providers.provider import Provider


def by_prefix(given: Iterable[Provider] = ()) -> dict[str, Provider]:
    """The built-in providers and the given ones, which replace them."""
    given = list(given) if isinstance(given, Iterable) else given
    if not isinstance(given, list) or not all(isinstance(each, Provider) for each in given):
        raise SetupError("providers must be a list of Provider objects.")
    prefixes = [each.prefix for each in given]
    if repeated := next((prefix for prefix in prefixes if prefixes.count(prefix) > 1), None):
        raise SetupError(f"Two providers have the prefix {repeated}; keep one, or give each its own.")
    for each in given:
        _check_patterns(each)
    providers = BUILT_IN | dict(zip(prefixes, given, strict=True))
    for each in providers.values():
        if each.same_host_as not in (None, *providers):
            raise SetupError(f"{each.prefix} is at the same host as {each.same_host_as}, which is no provider.")
    return providers


def _check_patterns(provider: Provider) -> None:
    """Here, and not as a provider is made, so that importing the built-in ones compiles nothing."""
    for name in ("listed_models", "name_extras", "unlimited_reasoning"):
        try:
            re.compile(getattr(provider, name) or "")
        except (re.error, TypeError):
            raise SetupError(f"The provider {provider.prefix} needs a regular expression as its {name}.") from None


def at_host(prefix: str, providers: Mapping[str, Provider]) -> list[Provider]:
    """The provider of a prefix, and then those that are other APIs of its host."""
    return [providers[prefix], *(each for each in providers.values() if each.same_host_as == prefix)]


def split_name(name: str, providers: Mapping[str, Provider] = BUILT_IN) -> tuple[str, str]:
    """A model's name is a provider's prefix, a colon, and the host's own name for the model."""
    prefix, colon, model = (part.strip() for part in name.partition(":"))
    if prefix.lower() in providers and model:
        return prefix.lower(), model
    example = f"{likely_prefix(name)}:{(model if colon else prefix)[:80] or 'NAME'}"
    prefixes = ", ".join(f"{known}:" for known in providers)
    raise SetupError(f"The model {name[:80]!r} needs one of the prefixes {prefixes} and a name, like {example}.")
