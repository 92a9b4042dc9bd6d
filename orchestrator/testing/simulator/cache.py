"""The prompt cache. Entries never expire, and can be read as soon as their request is billed."""

from typing import NamedTuple

from earmark.orchestrator.testing.simulator import tokens
from earmark.orchestrator.testing.simulator.transcript import Transcript

MINIMUM_TOKENS = 1_024


class CacheUse(NamedTuple):
    """Where, in tokens from the start of a prompt, each way of billing it ends."""

    read_end: int = 0
    long_write_end: int = 0
    short_write_end: int = 0


class Cache:
    def __init__(self) -> None:
        self._stored: dict[tuple[str, str], set[str]] = {}

    def use(self, model: str, transcript: Transcript) -> CacheUse:
        """Read the longest stored prefix that a marker covers, and store the marked ones."""
        prefixes = transcript.prefixes
        markers = [marker for marker in transcript.markers if prefixes[marker.position].tokens >= MINIMUM_TOKENS]
        if not markers:
            return CacheUse()
        stored = self._stored.setdefault((model, tokens.compact(transcript.schema)), set())
        covered = prefixes[: max(marker.position for marker in markers) + 1]
        read_end = next((prefix.tokens for prefix in reversed(covered) if prefix.fingerprint in stored), 0)
        long_end = max((prefixes[marker.position].tokens for marker in markers if marker.long_ttl), default=0)
        stored.update(prefixes[marker.position].fingerprint for marker in markers)
        return CacheUse(read_end, max(read_end, long_end), covered[-1].tokens)
