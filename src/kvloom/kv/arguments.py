"""Checks of what a caller gives `Cache`, and the mask that it gets back."""

from collections.abc import Iterable, Mapping

import numpy as np
import torch

from kvloom import wire
from kvloom.prompt import Prompt
from kvloom.values import did_you_mean, expect, whole_number

Tiers = Iterable[str] | None


def span_of(prompt: Prompt, skip: int, limit: int | None) -> range:
    length = len(expect("prompt", prompt, Prompt))
    return range(whole_number("skip", skip, 0, length), length if limit is None else whole_number("limit", limit))


def tiers_of(tiers: Tiers) -> list[str] | None:
    if tiers is None:
        return None
    names = list(tiers) if isinstance(tiers, Iterable) and not isinstance(tiers, str) else [tiers]
    for name in names:
        if name not in wire.TIERS:
            raise ValueError(f"unknown tier {name!r}; {did_you_mean(str(name), wire.TIERS)}")
    return names


def counts_of(by_tier: Mapping[str, int]) -> dict[str, int]:
    return {tier: whole_number("a count of tokens", by_tier[tier]) for tier in tiers_of(by_tier) or ()}


def mask_of(prompt: Prompt, start: int, end: int) -> torch.Tensor:
    mask = np.zeros(len(prompt), np.bool_)
    mask[start:end] = True
    return torch.from_numpy(mask)
