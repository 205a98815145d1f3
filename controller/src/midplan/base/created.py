"""What an Apply that died had created, as the runner logs it and as a person reads it."""

from collections.abc import Mapping

CREATED_EVENT = "apply.created"
"""The event of a log line with a resource's `address`, and its `id` once it is finished."""
_LIMIT = 1800


def describe_created(created: Mapping[str, str | None]) -> str:
    """Takes the ID at each address, or None if it was only begun. Returns a sentence, or ""."""
    parts: list[str] = []
    room = _LIMIT
    for address, found in created.items():
        part = f"began {address}" if found is None else f"finished {address}"
        if found:
            part += f" (ID {found})"
        if (room := room - len(part)) < 0:
            parts.append(f"and {len(created) - len(parts)} more, which are in the runner's log")
            break
        parts.append(part)
    return f" It {', '.join(parts)}." if parts else ""
