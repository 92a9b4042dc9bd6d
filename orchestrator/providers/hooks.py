"""A provider's `edit_` methods, as the wire formats call them."""

from earmark.agents.errors import SetupError
from earmark.orchestrator.providers.failures import CallFailed
from earmark.orchestrator.providers.provider import Provider
from earmark.orchestrator.wire.dialect import Edit
from earmark.orchestrator.wire.encoding import Json

_AFTER_SENDING = ("edit_reply", "edit_event")


def hook(provider: Provider, name: str) -> Edit | None:
    """None unless it is overridden. A fault in it is not retried, since the next reply would meet the same fault."""
    if getattr(type(provider), name) is getattr(Provider, name):
        return None
    method, where = getattr(provider, name), f"{type(provider).__name__}.{name}()"

    def failure(what: str) -> Exception:
        message = f"{where} {what}; it must return the edited dict."
        return CallFailed("provider_error", message, retryable=False) if name in _AFTER_SENDING else SetupError(message)

    def edit(value: Json) -> Json:
        try:
            edited = method(dict(value))
        except Exception as error:
            raise failure(f"raised {type(error).__name__}") from error
        if not isinstance(edited, dict):
            raise failure(f"returned {type(edited).__name__}")
        return edited

    return edit
