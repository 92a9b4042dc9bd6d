"""What makes two actions, or two results, the same."""

import re

import orjson

_VOLATILE = re.compile(
    r"\d(?:\d{3}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:[.,]\d+)?)?"  # a date with its time
    r"|\d?:\d\d:\d\d(?:[.,]\d+)?"  # a clock time
    r"|\d{0,5}\.\d{1,9} ?(?:ms|s|secs?|seconds)\b)"  # how long something took
)
_LABELLED = re.compile(
    r"\b(?:req|call|toolu)_[A-Za-z0-9]*\d[A-Za-z0-9]*"
    r"|\b(?:(?:request|trace|call|correlation)[ _-]?id|timestamp|ts)\W{1,4}[\w.-]+",
    re.I,
)
_LABELS = ("req", "call", "toolu_", "trace", "correlation", "timestamp", "ts=", 'ts"')
_VOLATILE_ARGUMENTS = frozenset({"request_id", "call_id", "trace_id", "nonce", "idempotency_key"})

_PROSE = re.compile(
    r"[^\s/\\|<>=(){}\[\];$*-][^\s/\\|<>={}\[\];$*]*(?: +[^\s/\\|<>={}\[\];$*-][^\s/\\|<>={}\[\];$*]*)+"
)
_WORD = re.compile(
    r"\b(?!(?:the|and|for|with|that|this|from|what|which|who|how|are|was|does|can|you|please|about)\b)\w{3,}"
)

_DONE = re.compile(
    r"\b(?:ok|okay|done|true|null|none|noted|sent|written|wrote|success\w*"
    r"|(?:sav|updat|edit|creat|delet|remov|add|appli|record|stor|mov|renam|replac|insert|patch)ed)\b",
    re.I,
)
_FAILED = re.compile(r"\b(?:no|not|nothing|cannot|can't|unable|invalid|denied|error\w*|exception|fail\w*)\b", re.I)
_SCANNED_CHARS = 32_000
SHORT_RESULT_CHARS = 300
"""A result up to this many characters may be a receipt for an action, rather than information."""


def normalize_result(result: str) -> str:
    """A result without the times and ids that differ on every try."""
    if len(result) > 2 * _SCANNED_CHARS:  # times and ids stand near the ends of a long result
        start, end = normalize_result(result[:_SCANNED_CHARS]), normalize_result(result[-_SCANNED_CHARS:])
        return f"{start}\n{hash(result[_SCANNED_CHARS:-_SCANNED_CHARS])}\n{end}"
    if ":" in result or "." in result:
        result = _VOLATILE.sub("", result)
    lowered = result.lower()
    for label in _LABELS:
        if label in lowered:
            return _LABELLED.sub("", result)
    return result


def normalize_arguments(arguments: str) -> bytes:
    """Arguments in one spelling, whatever their order and spacing."""
    return orjson.dumps(_parse(arguments), option=orjson.OPT_SORT_KEYS)


def split_arguments(arguments: str) -> tuple[bytes, frozenset[str]]:
    """Arguments as their target (paths, ids, numbers, commands) and the words of their prose."""
    target, words = {}, set()
    for name, value in _parse(arguments).items():
        if isinstance(value, str) and _PROSE.fullmatch(value.strip()):
            words.update(_WORD.findall(value.lower()))
        else:
            target[name] = value
    return orjson.dumps(target, option=orjson.OPT_SORT_KEYS), frozenset(words)


def same_topic(words: frozenset[str], others: frozenset[str]) -> bool:
    """Whether two pieces of prose are about the same thing."""
    return 3 * len(words & others) >= min(len(words), len(others))


def is_failure(result: str) -> bool:
    return _FAILED.search(result, 0, SHORT_RESULT_CHARS) is not None


def is_receipt(result: str) -> bool:
    """Whether a result only confirms that the action was carried out."""
    return (
        len(result) <= SHORT_RESULT_CHARS
        and not is_failure(result)
        and (not result.strip() or bool(_DONE.search(result)))
    )


def _parse(arguments: str) -> dict[str, object]:
    try:
        parsed = orjson.loads(arguments)
    except orjson.JSONDecodeError:
        return {"": ascii(arguments)}
    if not isinstance(parsed, dict) or arguments.count("[") + arguments.count("{") > 200:
        return {"": arguments}  # orjson reads deeper nesting than it writes
    if not _VOLATILE_ARGUMENTS.isdisjoint(parsed):
        return {name: value for name, value in parsed.items() if name not in _VOLATILE_ARGUMENTS}
    return parsed
