"""What the cache knows of a model: its fingerprint, and the shape of its KV."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvloom.core.parsing import check_int, check_length, check_str

MAX_FINGERPRINT_CHARACTERS = 256  # so that it fits in a record's header
MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_KINDS = 256  # An entry's key has one byte for its kind.


@dataclass(frozen=True, slots=True)
class LayerKind:
    """The layers that have the same attention window. A chunk has one entry for each kind."""

    layers: tuple[int, ...]  # their indices in the model
    window: int | None  # in tokens; None is full attention


@dataclass(frozen=True)
class Model:
    """A model's identity and the shape of its KV. The constructor raises ValueError for a bad field.

    `fingerprint` must change whenever the weights or the configuration do; it is never a name or a path.
    `dtype` is the KV's torch dtype, or its name. `value_dim` is V's width where it differs from K's.
    `windows` gives each layer's sliding window in tokens, or None for a layer of full attention.
    """

    fingerprint: str
    layers: int
    kv_heads: int
    head_dim: int
    dtype: object
    value_dim: int | None = None
    windows: Sequence[int | None] | None = None

    def __post_init__(self) -> None:
        _check_fingerprint(self.fingerprint)
        _check_dtype(self.dtype)
        num_layers = check_int("layers", self.layers, 1, MAX_LAYERS)
        value_dim = self.head_dim if self.value_dim is None else self.value_dim
        # Fill in the defaults, and convert to plain ints and tuples. `vars` is the way into a frozen dataclass.
        vars(self).update(
            layers=num_layers,
            windows=_window_of_each_layer(self.windows, num_layers),
            kv_heads=check_int("kv_heads", self.kv_heads, 1, MAX_HEADS),
            head_dim=check_int("head_dim", self.head_dim, 1),
            value_dim=check_int("value_dim", value_dim, 1),
        )
        if len(self.kinds) > MAX_KINDS:
            raise ValueError(f"the model has {len(self.kinds)} different windows; the limit is {MAX_KINDS}")

    @cached_property
    def dtype_name(self) -> str:
        """The name of the KV's dtype, such as "bfloat16"."""
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def kinds(self) -> tuple[LayerKind, ...]:
        """The layers grouped by their window, in the order of each group's first layer."""
        layers_by_window: dict[int | None, list[int]] = {}
        for layer, window in enumerate(self.windows or ()):
            layers_by_window.setdefault(window, []).append(layer)
        return tuple(LayerKind(tuple(layers), window) for window, layers in layers_by_window.items())


def _check_fingerprint(fingerprint: str) -> None:
    check_str("fingerprint", fingerprint)
    if not 0 < len(fingerprint) <= MAX_FINGERPRINT_CHARACTERS:
        raise ValueError(f"fingerprint must have 1 to {MAX_FINGERPRINT_CHARACTERS} characters")
    if not fingerprint.isprintable():
        raise ValueError("fingerprint must be printable text")


def _check_dtype(dtype: object) -> None:
    is_torch_dtype = str(dtype).startswith("torch.")  # This layer must not import torch.
    is_name = isinstance(dtype, str) and dtype != ""
    if not (is_torch_dtype or is_name):
        raise ValueError(f"dtype must be a torch dtype such as torch.bfloat16, not {dtype!r}")


def _window_of_each_layer(windows: Sequence[int | None] | None, num_layers: int) -> tuple[int | None, ...]:
    """Check the `windows` argument, and return it as a tuple. By default, every layer has full attention."""
    if windows is None:
        return (None,) * num_layers
    check_length("windows", windows, MAX_LAYERS)
    if not isinstance(windows, Sequence) or len(windows) != num_layers:
        raise ValueError(f"windows must have one item for each of the {num_layers} layers")
    return tuple(None if window is None else check_int("a window", window, 1) for window in windows)


# The placeholder for a cache that is opened before its model is known.
UNIDENTIFIED_MODEL = Model("unidentified", layers=1, kv_heads=1, head_dim=1, dtype="float32")
