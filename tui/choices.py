"""Helpers for keys that cycle through choices or toggle a selection."""

from collections.abc import Iterable
from typing import TypeVar

T = TypeVar("T")


def next_choice(choices: Iterable[T], current: T) -> T:
    cycle = list(choices)
    return cycle[(cycle.index(current) + 1) % len(cycle)]


def toggle(selected: list[T], item: T) -> None:
    if item in selected:
        selected.remove(item)
    else:
        selected.append(item)
