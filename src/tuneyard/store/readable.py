"""A config in a form that JSON can hold and a person can read."""

import itertools
import json
import reprlib
from typing import Any

from tuneyard.common.nested import Config
from tuneyard.common.plain import MAX_DEPTH, LimitError, plain

REPEATED_LIMIT = 20_000
"""Characters of JSON for a config that is written again with every result."""

_MAX_KEYS = 500
_SMALL = 100
"""Characters up to which a value is never abridged, however many others there are."""


def readable(config: Config, limit: int = REPEATED_LIMIT) -> Config:
    """The config as plain data of about `limit` characters. The largest values are abridged."""
    converted: Config = _converted(config, 0)
    return converted if _size(converted) <= limit else _abridged_dict(converted, limit)


def _converted(value: Any, depth: int) -> Any:
    if depth == 0 or (type(value) is dict and depth < MAX_DEPTH):
        return {plain(str(key)): _converted(item, depth + 1) for key, item in value.items()}
    try:
        return plain(value)
    except LimitError:
        return plain(reprlib.repr(value))


def _abridged_dict(mapping: Config, limit: int) -> Config:
    """Share the limit among the values, smallest first, so that the small ones stay whole."""
    kept = dict(itertools.islice(mapping.items(), max(_MAX_KEYS, limit // _SMALL)))
    sizes = {key: _size(value) for key, value in kept.items()}
    for index, key in enumerate(sorted(kept, key=sizes.__getitem__)):
        share = max(_SMALL, limit // (len(kept) - index))
        if sizes[key] > share:
            value = kept[key]
            holds_settings = isinstance(value, dict) and len(value) <= share // _SMALL
            kept[key] = _abridged_dict(value, share) if holds_settings else _SHORT.repr(value)
        limit -= _size(kept[key])
    if left_out := len(mapping) - len(kept):
        kept["..."] = f"{left_out:,} more keys"
    return kept


def _size(value: Any) -> int:
    return len(json.dumps(value))


_SHORT = reprlib.Repr()
_SHORT.maxlevel = 2
