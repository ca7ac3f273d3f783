"""How KV changes with position. It is measured on the model, so no architecture needs code of its own.

A token that attends only to itself has the same hidden states at any position. So its KV at two positions differs, in
every layer, by just the rotation. Each angle is read from a shift of 1, and refined on ever longer shifts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kvloom.blend.passes import Forward, Pass
from kvloom.blend.plan import NotBlended

TOKENS = 4
GROWTH = 16  # from one shift to the next. An angle's error, times this, must stay well under half a turn.
CHECK_SHIFT = 37  # on which nothing is fitted
TOLERANCE = {4: 0.02, 2: 0.1}  # the relative error that rounding can explain, by an element's bytes


@dataclass(frozen=True, slots=True)
class Rotation:
    partner: torch.Tensor  # [dim]: the other of its pair, or itself
    angles: torch.Tensor  # [dim], float64: radians a position, of opposite signs in a pair

    def tables(self, shifts: torch.Tensor) -> torch.Tensor:
        """[cosine or sine, shift, 1, dim]"""
        turns = shifts[:, None, None] * self.angles
        return torch.stack([turns.cos(), turns.sin()]).float()

    def apply(self, rows: torch.Tensor, tables: torch.Tensor) -> torch.Tensor:
        other = rows.gather(-1, self.partner.to(rows.device).expand_as(rows))
        return torch.addcmul(rows * tables[0], other, tables[1]).to(rows.dtype)


Rotations = list[tuple[Rotation | None, ...]]  # of each layer's K and V; None where position plays no part


class _Alone(Pass):
    def mask(self, window: int | None = None) -> torch.Tensor:
        return torch.eye(len(self.positions), dtype=torch.bool, device=self.positions.device)


def measure(forward: Forward, layers: int, longest: int, vocabulary: int, device: torch.device) -> Rotations:
    """For prompts of up to `longest` tokens. Raises `NotBlended` if no rotation explains a layer."""
    shifts = [*(GROWTH**n for n in range(math.ceil(math.log(max(longest - 1, 2), GROWTH)))), longest - 1]
    positions = torch.tensor([0, *shifts, min(CHECK_SHIFT, longest - 1)])
    tokens = (torch.arange(TOKENS) * 7 + 3) % vocabulary
    alone = _Alone(positions.repeat_interleave(TOKENS).to(device))
    alone.run(forward, tokens.repeat(len(positions)).to(device))
    if sorted(alone.seen) != list(range(layers)):
        raise NotBlended("model", "not every layer keeps keys and values of its own")
    return [tuple(_explain(side, positions, layer) for side in alone.seen[layer]) for layer in range(layers)]


def _explain(side: torch.Tensor, positions: torch.Tensor, layer: int) -> Rotation | None:
    rows = side.cpu().double().reshape(len(positions), -1, side.shape[-1])  # [position, token and head, dim]
    tolerance = TOLERANCE[min(max(side.element_size(), 2), 4)] * float(rows[0].norm())

    def error(got: torch.Tensor) -> float:
        return float((got - rows).norm(dim=(1, 2)).max())

    if error(rows[:1]) <= tolerance:
        return None
    fits = (_fit(rows[:-1], positions[:-1], partner) for partner in _pairings(side.shape[-1], rows))
    errors = {error(fit.apply(rows[:1].expand_as(rows), fit.tables(positions))): fit for fit in fits}
    if not min(errors) <= tolerance:
        raise NotBlended("positions", f"in layer {layer}, they are not a rotation of the keys")
    return errors[min(errors)]


def _pairings(dim: int, rows: torch.Tensor) -> Iterator[torch.Tensor]:
    """Neighbours; or the two halves of all dims, or of the first or the last few."""
    same = torch.arange(dim)
    yield (same ^ 1).clamp(max=dim - 1)
    # Each half starts with its fastest pair, so it starts where a shift of 1 moves most.
    moved = (rows[1] - rows[0]).norm(dim=0) / rows[0].norm(dim=0).clamp(min=1e-30)
    likely = set(moved.topk(min(dim, 12)).indices.tolist())
    for half in range(1, dim // 2 + 1):
        for first in {0, dim - 2 * half}:
            if 2 * half == dim or {first, first + half} <= likely:
                partner = same.clone()
                partner[first : first + 2 * half] = same[first : first + 2 * half].roll(half)
                yield partner


def _fit(rows: torch.Tensor, positions: torch.Tensor, partner: torch.Tensor) -> Rotation:
    # A dim and its partner are a complex number, which a shift multiplies by exp(-i angle).
    numbers = torch.complex(rows, rows[..., partner])
    turns = (numbers[0] * numbers.conj()).sum(1).angle()
    angles = torch.zeros(len(partner), dtype=torch.float64)
    for shift, turn in zip(positions[1:].tolist(), turns[1:], strict=True):
        angles += ((turn - shift * angles + math.pi) % math.tau - math.pi) / shift
    return Rotation(partner, angles * (partner != torch.arange(len(partner))))
