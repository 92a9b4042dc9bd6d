"""What each model accepts, by the start of its name."""

import re

USUAL_OUTPUT = 8_192
"""The output limit that a model is taken to accept when nothing is known of it."""
ANY_OUTPUT = 128_000
_LARGEST_OUTPUT = [
    (re.compile(pattern), tokens)
    for pattern, tokens in (
        (r"claude-3-(haiku|opus|sonnet)", 4_096),
        (r"claude-3-5", 8_192),
        (r"claude-(opus-4(-[01]|-\d{8})?($|-)(?![5-9])|4-opus)", 32_000),
        (r"claude-(3-7|4-|(sonnet|haiku)-4|opus-4-5)", 64_000),
        (r"claude-", ANY_OUTPUT),
        (r"gpt-3|gpt-4($|-)|gpt-4o-2024-05", 4_096),
        (r"(chat)?gpt-(4o|4\.5|[\d.]+-chat)", 16_384),
        (r"gpt-4\.1|o1-(mini|preview)", 32_768),
        (r"o\d", 100_000),
        (r"gpt-\d", ANY_OUTPUT),
    )
]


def largest_output(model: str) -> int:
    """A model that is newer than the table has the limit of its family's latest."""
    return next((tokens for pattern, tokens in _LARGEST_OUTPUT if pattern.match(model.lower())), USUAL_OUTPUT)
