"""What of a loaded model decides its KV, and can be changed while it serves."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from kvloom.engines.identity import checksums

# Buffers that vLLM's models write in each forward pass. Any other buffer counts as a weight.
_SCRATCH = re.compile(
    r"(^|_)(buffer|counters?|counts|topk_indices|hidden_states|input_embeds|per_layer_inputs|mrope_positions"
    r"|draft_tokens|prefetched_lookup)$"
)


class ModelState:
    """With `experts_move`, as under expert load balancing, the experts are left out."""

    def __init__(self, models: Sequence[torch.nn.Module], experts_move: bool) -> None:
        self._models = models
        self._experts_move = experts_move
        self._modules = self._find_modules()
        # What a model makes later, such as a cached copy of a weight, follows from these.
        self._buffers = [
            (module, name)
            for module in self._modules
            for name, buffer in module._buffers.items()
            if buffer is not None and not _SCRATCH.search(name)
        ]
        self._numbers = [
            (module, name) for module in self._modules for name, value in vars(module).items() if type(value) is float
        ]

    def tensors(self) -> list[torch.Tensor]:
        """Return the weights and buffers whose bytes can be read."""
        buffers = [module._buffers.get(name) for module, name in self._buffers]
        inner = [part for tensor in (*self._parameters(), *buffers) if tensor is not None for part in _parts(tensor)]
        return list(filter(is_plain, inner))

    def read(self, after_sleep: bool) -> tuple[object, bool]:
        """Return a value that differs after any change, and whether it covers all that could have been changed.

        Some kernels keep a weight in memory of their own and leave an empty tensor. Only sleep can change that.
        """
        self._modules = self._find_modules()
        parameters = [part for parameter in self._parameters() for part in _parts(parameter)]
        exposed = [part for part in parameters if after_sleep or (part.numel() and not part.is_meta)]
        is_whole = bool(parameters) and not self._experts_move and all(map(is_plain, exposed))
        numbers = [repr(vars(module).get(name)) for module, name in self._numbers]
        return (list(map(_code_of, self._modules)), numbers, checksums(self.tensors())), is_whole

    def _find_modules(self) -> list[torch.nn.Module]:
        named = [item for model in self._models for item in model.named_modules()]
        return [module for name, module in named if not (self._experts_move and "experts" in name)]

    def _parameters(self) -> list[torch.Tensor]:
        return [weight for module in self._modules for weight in module._parameters.values() if weight is not None]


def loaded_models(worker: Any) -> list[torch.nn.Module]:
    """Return a worker's model, and then its draft model if it has one."""
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


def parameter_checksums(model: torch.nn.Module) -> dict[str, object]:
    """Return a checksum of each parameter that can be read, by its name and device."""
    plain = {f"{name} {weight.device}": weight for name, weight in model.named_parameters() if is_plain(weight)}
    return dict(zip(plain, checksums(list(plain.values())), strict=True))


def is_plain(weight: torch.Tensor) -> bool:
    """Some kernels keep a weight in a form of their own, and leave an empty tensor or a wrapper in its place."""
    wrapper = type(weight).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return bool(weight.numel()) and not (wrapper or weight.is_meta or weight.is_quantized or weight.is_mkldnn)


def _parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield a tensor, or the tensors that it wraps, such as a quantised weight's codes and scales."""
    flatten = getattr(type(tensor), "__tensor_flatten__", None)
    if flatten is None:
        yield tensor
        return
    for name in flatten(tensor)[0]:
        yield from _parts(getattr(tensor, name))


def _code_of(module: torch.nn.Module) -> object:
    hooks = list(module._forward_pre_hooks), list(module._forward_hooks)
    return type(module), type(module).forward, vars(module).get("forward"), hooks
