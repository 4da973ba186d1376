"""Choosing and renaming metrics, as all of these callbacks do."""

from collections.abc import Mapping, Sequence
from typing import Any

Wanted = str | Sequence[str] | Mapping[str, str] | None


def select(found: Mapping[str, Any], wanted: Wanted) -> dict[str, Any]:
    """The wanted metrics. A dict maps each name to report to the library's name for it."""
    if not wanted:
        return dict(found)
    if not isinstance(wanted, Mapping):
        wanted = {name: name for name in ([wanted] if isinstance(wanted, str) else wanted)}
    return {ours: found[theirs] for ours, theirs in wanted.items() if theirs in found}
