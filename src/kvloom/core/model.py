"""A model, as the cache sees it: who it is, and the shape of its KV."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kvloom.core.parsing import check_length, text, whole_number

MAX_FINGERPRINT = 256  # characters, so that it fits a record's header
MAX_LAYERS = MAX_HEADS = 1024
MAX_KINDS = 256


@dataclass(frozen=True, slots=True)
class LayerKind:
    """Layers that look back equally far. A chunk has one entry for each kind."""

    layers: tuple[int, ...]
    window: int | None  # None is full attention


@dataclass(frozen=True)
class Model:
    """`fingerprint` must change whenever the weights or the configuration do; it is never a name or a path.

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
        if not 0 < len(text("fingerprint", self.fingerprint)) <= MAX_FINGERPRINT:
            raise ValueError(f"fingerprint must have 1 to {MAX_FINGERPRINT} characters")
        if not self.fingerprint.isprintable():
            raise ValueError("fingerprint must be printable text")
        if not (str(self.dtype).startswith("torch.") or (isinstance(self.dtype, str) and self.dtype)):
            raise ValueError(f"dtype must be a torch dtype such as torch.bfloat16, not {self.dtype!r}")
        layers = whole_number("layers", self.layers, 1, MAX_LAYERS)
        windows = [None] * layers if self.windows is None else self.windows
        check_length("windows", windows, MAX_LAYERS)
        if not isinstance(windows, Sequence) or len(windows) != layers:
            raise ValueError(f"windows must have one item for each of the {layers} layers")
        vars(self).update(
            layers=layers,
            kv_heads=whole_number("kv_heads", self.kv_heads, 1, MAX_HEADS),
            head_dim=whole_number("head_dim", self.head_dim, 1),
            value_dim=whole_number("value_dim", self.head_dim if self.value_dim is None else self.value_dim, 1),
            windows=tuple(None if window is None else whole_number("a window", window, 1) for window in windows),
        )
        if len(self.kinds) > MAX_KINDS:
            raise ValueError(f"the model has {len(self.kinds)} different windows; the limit is {MAX_KINDS}")

    @cached_property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def kinds(self) -> tuple[LayerKind, ...]:
        """In the order of each kind's first layer."""
        layers: dict[int | None, list[int]] = {}
        for layer, window in enumerate(self.windows or ()):
            layers.setdefault(window, []).append(layer)
        return tuple(LayerKind(tuple(members), window) for window, members in layers.items())


UNIDENTIFIED = Model("unidentified", 1, 1, 1, "float32")  # for a cache that is opened before its model is known
