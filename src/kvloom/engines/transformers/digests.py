"""Digests of tensors in memory, cheap enough to take on every request.

Nothing but a tensor's bytes can tell that it changed: `tensor.data.mul_(2)` moves no version counter. So each
request reads the weights once with a fast checksum, as a decoding step does, and SHA-256 runs only on a change.
"""

from collections.abc import Mapping

import torch

from kvloom.core import host
from kvloom.core.threads import ThreadPool
from kvloom.engines.bypass import Bypass
from kvloom.engines.identity import Checksum, checksum, checksums, digest


class Digests:
    def __init__(self) -> None:
        self._workers = ThreadPool("digest", min(host.cores(), 8))
        self._known: dict[Checksum, bytes] = {}

    def of(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
        for name, tensor in tensors.items():
            _check_readable(name, tensor)
        distinct = sorted({id(tensor): tensor for tensor in tensors.values()}.values(), key=lambda t: -t.nbytes)
        if all(tensor.is_cpu for tensor in distinct):
            results = list(self._workers.map(self._digest, distinct))
        else:  # on the caller's thread, whose stream orders the reads after its writes
            results = list(map(self._digest, distinct, checksums(distinct)))
        if len(self._known) > 16 * len(distinct):  # room for several adapters, but not for a training run's history
            self._known = {}
        self._known.update(results)
        by_id = {id(tensor): digest for tensor, (_, digest) in zip(distinct, results, strict=True)}
        return {name: by_id[id(tensor)] for name, tensor in tensors.items()}

    def of_one(self, tensor: torch.Tensor) -> bytes:
        _check_readable("an attribute's tensor", tensor)
        key, found = self._digest(tensor)
        self._known[key] = found
        return found

    def close(self) -> None:
        self._workers.shutdown()

    def _digest(self, tensor: torch.Tensor, before: Checksum | None = None) -> tuple[Checksum, bytes]:
        before = before or checksum(tensor)
        if known := self._known.get(before):
            return before, known
        full = digest(tensor)
        if checksum(tensor) != before:
            raise Bypass("model_changed", "the weights are being changed")
        return before, full


def _check_readable(name: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_quantized:
        raise Bypass("weights", f"{name} is quantised, sharded or offloaded, so its content is unknown")
