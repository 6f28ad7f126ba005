"""Sizes and lists as words."""

from collections.abc import Sequence

from humanize import naturalsize


def format_size(size: int | None) -> str:
    if size is None:
        return "unknown"
    return naturalsize(size, binary=True, format="%.2f" if abs(size) >= 2**30 else "%.4g")


def format_delta(delta: int) -> str:
    return f"{'-' if delta < 0 else '+'}{format_size(abs(delta))}" if delta else "±0"


def format_list(names: Sequence[str], most: int = 3) -> str:
    rest = len(names) - most
    return ", ".join(names[:most]) + f" and {rest:,} more" if rest > 1 else ", ".join(names)


def format_threads(names: Sequence[str]) -> str:
    return f"the thread{'s' * (len(names) > 1)} {format_list([repr(name) for name in names])}"
