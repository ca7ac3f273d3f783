"""Checks of what a caller gives `Cache`, and the mask that it gets back."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from kvloom import wire
from kvloom.prompt import Prompt
from kvloom.record import MAX_KEY_BYTES
from kvloom.values import bounded_list, did_you_mean, expect, whole_number

Tiers = Iterable[str] | None
MAX_TIER_NAMES = 64
MAX_KEYS = 2**21  # more would not fit in a message
MAX_PIECES = 2**20  # of a prompt, or breaks in it


def span_of(prompt: Prompt, skip: int, limit: int | None) -> range:
    length = len(expect("prompt", prompt, Prompt))
    return range(whole_number("skip", skip, 0, length), length if limit is None else whole_number("limit", limit))


def tiers_of(tiers: Tiers) -> list[str] | None:
    if tiers is None:
        return None
    several = isinstance(tiers, Iterable) and not isinstance(tiers, str)
    names: list[Any] = bounded_list("tiers", tiers, MAX_TIER_NAMES) if several else [tiers]
    for name in names:
        if name not in wire.TIERS:
            raise ValueError(f"unknown tier {name!r}; {did_you_mean(str(name), wire.TIERS)}")
    return names


def counts_of(by_tier: Mapping[str, int]) -> dict[str, int]:
    return {tier: whole_number("a count of tokens", by_tier[tier]) for tier in tiers_of(by_tier) or ()}


def seconds_of(seconds: float) -> float:
    if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a number from 0 up, not {seconds!r}")
    return seconds


def keys_of(keys: Iterable[bytes]) -> list[bytes]:
    asked = bounded_list("keys", keys, MAX_KEYS) if isinstance(keys, Iterable) else [keys]
    if not all(isinstance(key, bytes) and 0 < len(key) <= MAX_KEY_BYTES for key in asked):
        raise ValueError("keys must be a list of those that `entry_keys` gives")
    return asked


def mask_of(prompt: Prompt, start: int, end: int) -> torch.Tensor:
    mask = np.zeros(len(prompt), np.bool_)
    mask[start:end] = True
    return torch.from_numpy(mask)
