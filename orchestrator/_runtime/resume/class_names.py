"""Naming a stored value's class, so that it can be read back without importing anything."""

import sys
from operator import attrgetter
from typing import Any


def name_of(kind: type) -> list[str]:
    return [kind.__module__, kind.__qualname__]


def loaded_class(name: list[str]) -> Any:
    """Raises `LookupError` or `AttributeError` unless it is in a module that is already loaded."""
    return attrgetter(name[1])(sys.modules[name[0]])
