"""Signatures on hidden reasoning.

A seal carries its own token count and uses no secret, so one simulator accepts a transcript begun on another.
"""

from hashlib import blake2b

from earmark.orchestrator.testing._simulator.rules import Rejection


def seal(tokens: int, content: str, history: str = "") -> str:
    """Vouch for `content`, the hidden tokens behind it, and optionally the history that it followed."""
    claim = f"{tokens}.{history}"
    return f"{claim}.{blake2b(f'{claim}.{content}'.encode(), digest_size=16).hexdigest()}"


def unseal(sealed: str, content: str, rejection: Rejection) -> tuple[int, str]:
    """The tokens and history that were sealed. Raises `rejection` if anything was altered."""
    try:
        tokens, history, _ = sealed.split(".")
        if seal(int(tokens), content, history) == sealed:
            return int(tokens), history
    except ValueError:
        pass
    raise rejection
