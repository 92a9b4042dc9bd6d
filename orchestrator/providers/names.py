"""Model names: an API's prefix, a colon, and the provider's own name."""

from earmark.agents.errors import SetupError
from earmark.orchestrator.wire import APIS


def split_name(name: str) -> tuple[str, str]:
    prefix, colon, model = (part.strip() for part in name.partition(":"))
    if prefix.lower() in APIS and model:
        return prefix.lower(), model
    example = f"{'anthropic' if 'claude' in name else 'openai'}:{(model if colon else prefix)[:80] or 'NAME'}"
    prefixes = ", ".join(f"{api}:" for api in APIS)
    raise SetupError(f"The model {name[:80]!r} needs one of the prefixes {prefixes} and a name, like {example}.")
