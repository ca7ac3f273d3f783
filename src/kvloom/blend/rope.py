"""Moves KV to another position, by the rotation that RoPE applies. This is CacheBlend's positional recovery.

The rotation is measured on the model, so no architecture needs code of its own. A token that attends only to itself
has the same hidden states at any position. So its KV at two positions differs, in every layer, by just the rotation.
Each angle is read from a shift of 1, and refined on ever longer shifts.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from kvloom.blend.passes import BlendPass, KeysAndValues, ModelForward
from kvloom.blend.plan import NotBlended

PROBE_TOKENS = 4  # that are computed at each position
SHIFT_GROWTH = 16  # from one shift to the next. An angle's error, times this, must stay well under half a turn.
HELD_OUT_SHIFT = 37  # no angle is fitted on it, so it tests the fit
FASTEST_DIMS = 12  # among so many, a partial rotation's first pair is looked for

# The relative error that rounding can explain.
TOLERANCE_32_BIT = 0.02
TOLERANCE_16_BIT = 0.1


@dataclass(frozen=True, slots=True)
class Rotation:
    """How one layer's keys or values turn with position. Dimensions turn in pairs."""

    partner: torch.Tensor  # [dim]: the other dimension of its pair, or itself if it does not turn
    angles: torch.Tensor  # [dim], float64: radians a position, of opposite signs in a pair
    _tables_by_device: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict, init=False)

    def kernel_tables(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the partners, and the angles in whole turns, on the device. They are sent there once."""
        if device not in self._tables_by_device:
            self._tables_by_device[device] = (self.partner.to(device), (self.angles / math.tau).to(device))
        return self._tables_by_device[device]

    def cos_sin(self, shifts: torch.Tensor) -> torch.Tensor:
        """Return the tables for moving tokens by each of `shifts` positions, as [cosine or sine, shift, 1, dim]."""
        angles = shifts[:, None, None] * self.angles
        return torch.stack([angles.cos(), angles.sin()]).float()

    def apply(self, vectors: torch.Tensor, cos_sin: torch.Tensor) -> torch.Tensor:
        """Return `vectors`, which are [token, head, dim], rotated by tables that have a shift for each token."""
        cos, sin = cos_sin
        partners = vectors.gather(-1, self.partner.to(vectors.device).expand_as(vectors))
        return torch.addcmul(vectors * cos, partners, sin).to(vectors.dtype)


Rotations = list[tuple[Rotation | None, ...]]  # of each layer's keys and values; None where position plays no part


class _IsolatedPass(BlendPass):
    """A pass in which each token attends only to itself. It keeps every layer's keys and values."""

    def __init__(self, positions: torch.Tensor) -> None:
        super().__init__(positions)
        self.kv_by_layer: dict[int, KeysAndValues] = {}

    def update(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> KeysAndValues:
        self.kv_by_layer[layer] = (keys.clone(), values.clone())
        return keys, values

    def mask(self, window: int | None = None) -> torch.Tensor:
        return torch.eye(len(self.positions), dtype=torch.bool, device=self.positions.device)


def measure_rotations(
    forward: ModelForward, num_layers: int, max_model_len: int, vocab_size: int, device: torch.device
) -> Rotations:
    """Measure every layer's rotation in one forward pass, over the model's whole context.

    Raise `NotBlended` if no rotation explains a layer.
    """
    positions = _probe_positions(last_position=max_model_len - 1)
    token_ids = (torch.arange(PROBE_TOKENS) * 7 + 3) % vocab_size  # any few that differ
    probe = _IsolatedPass(positions.repeat_interleave(PROBE_TOKENS).to(device))
    probe.run(forward, token_ids.repeat(len(positions)).to(device))
    if sorted(probe.kv_by_layer) != list(range(num_layers)):
        raise NotBlended("model", "not every layer keeps keys and values of its own")
    return [
        tuple(_find_rotation(side, positions, layer) for side in probe.kv_by_layer[layer])
        for layer in range(num_layers)
    ]


def _probe_positions(last_position: int) -> torch.Tensor:
    """Return position 0, then the growing shifts on which the angles are fitted, and last the held-out shift."""
    num_powers = math.ceil(math.log(max(last_position, 2), SHIFT_GROWTH))
    powers = [SHIFT_GROWTH**exponent for exponent in range(num_powers)]
    return torch.tensor([0, *powers, last_position, min(HELD_OUT_SHIFT, last_position)])


def _find_rotation(side: torch.Tensor, positions: torch.Tensor, layer: int) -> Rotation | None:
    """Return the rotation that explains a layer's keys or values at all `positions`, or None if they do not change."""
    measured = side.cpu().double().reshape(len(positions), -1, side.shape[-1])  # [position, token and head, dim]
    at_zero = measured[:1].expand_as(measured)
    relative_tolerance = TOLERANCE_32_BIT if side.element_size() >= 4 else TOLERANCE_16_BIT
    tolerance = relative_tolerance * float(measured[0].norm())

    def worst_error(predicted: torch.Tensor) -> float:
        return float((predicted - measured).norm(dim=(1, 2)).max())

    if worst_error(at_zero) <= tolerance:
        return None
    rotations_by_error = {}
    for partner in _possible_pairings(measured):
        rotation = _fit_angles(measured[:-1], positions[:-1], partner)
        predicted = rotation.apply(at_zero, rotation.cos_sin(positions))
        rotations_by_error[worst_error(predicted)] = rotation
    least_error = min(rotations_by_error)
    if not least_error <= tolerance:  # so that a NaN fails too
        raise NotBlended("positions", f"in layer {layer}, they are not a rotation of the keys")
    return rotations_by_error[least_error]


def _possible_pairings(measured: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield each dimension's partner, for each way in which models pair them.

    Neighbours pair up, as in GPT-J, or else two halves do, as in Llama. The halves may be of all dimensions, or of
    only the first or the last few.
    """
    head_dim = measured.shape[-1]
    dims = torch.arange(head_dim)
    yield (dims ^ 1).clamp(max=head_dim - 1)

    # Each half starts with its fastest pair, so it starts where a shift of 1 changes most.
    change = (measured[1] - measured[0]).norm(dim=0) / measured[0].norm(dim=0).clamp(min=1e-30)
    fastest_dims = set(change.topk(min(head_dim, FASTEST_DIMS)).indices.tolist())
    for half in range(1, head_dim // 2 + 1):
        rotary_dim = 2 * half
        for first in {0, head_dim - rotary_dim}:
            if rotary_dim == head_dim or {first, first + half} <= fastest_dims:
                rotary = slice(first, first + rotary_dim)
                partner = dims.clone()
                partner[rotary] = dims[rotary].roll(half)
                yield partner


def _fit_angles(measured: torch.Tensor, positions: torch.Tensor, partner: torch.Tensor) -> Rotation:
    """Return the rotation with this pairing that takes the vectors from the first of `positions` to the others."""
    # A dimension and its partner are a complex number, which each position multiplies by exp(-i angle).
    numbers = torch.complex(measured, measured[..., partner])
    phases = (numbers[0] * numbers.conj()).sum(1).angle()  # [position, dim], known only up to whole turns
    angles = torch.zeros(len(partner), dtype=torch.float64)
    for shift, phase in zip(positions[1:].tolist(), phases[1:], strict=True):
        # The angles so far give the whole turns. What is left over, between -pi and pi, corrects them.
        residual = (phase - shift * angles + math.pi) % math.tau - math.pi
        angles += residual / shift
    has_partner = partner != torch.arange(len(partner))
    return Rotation(partner, angles * has_partner)
