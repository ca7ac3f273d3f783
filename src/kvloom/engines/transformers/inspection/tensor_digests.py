"""Digests of tensors in memory, cheap enough to take on every call.

Nothing but a tensor's bytes can tell that it changed: `tensor.data.mul_(2)` moves no version counter. So each call
reads the weights once with a fast checksum, as a decoding step does, and SHA-256 runs only on a change.
"""

from collections.abc import Mapping

import torch

from kvloom.core import host
from kvloom.core.threads import ThreadPool
from kvloom.engines.bypass import Bypass
from kvloom.engines.identity import Checksum, tensor_checksum, tensor_checksums, tensor_sha256

MAX_DIGEST_THREADS = 8
MAX_KNOWN_DIGESTS_PER_TENSOR = 16  # room for several adapters, but not for a training run's history


class TensorDigests:
    """Computes the SHA-256 of tensors, and remembers each under the tensor's checksum."""

    def __init__(self) -> None:
        self._threads = ThreadPool("digest", min(host.available_cores(), MAX_DIGEST_THREADS))
        self._known_digests: dict[Checksum, bytes] = {}

    def digest_all(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, bytes]:
        """Return each tensor's digest by its name, or raise `Bypass`. Tied weights are read once."""
        for name, tensor in tensors.items():
            _check_readable(name, tensor)
        tensors_by_id = {id(tensor): tensor for tensor in tensors.values()}
        largest_first = sorted(tensors_by_id.values(), key=lambda tensor: -tensor.nbytes)
        if all(tensor.is_cpu for tensor in largest_first):
            results = list(self._threads.map(self._checksum_and_digest, largest_first))
        else:
            # The checksums wait for the caller's stream, so that other threads then see what it has written.
            checksums = tensor_checksums(largest_first)
            is_known = all(checksum in self._known_digests for checksum in checksums)
            map_tensors = map if is_known else self._threads.map
            results = list(map_tensors(self._checksum_and_digest, largest_first, checksums))

        if len(self._known_digests) > MAX_KNOWN_DIGESTS_PER_TENSOR * len(largest_first):
            self._known_digests = {}
        self._known_digests.update(results)
        digests_by_id = {id(tensor): sha256 for tensor, (_, sha256) in zip(largest_first, results, strict=True)}
        return {name: digests_by_id[id(tensor)] for name, tensor in tensors.items()}

    def digest_attribute(self, tensor: torch.Tensor) -> bytes:
        """Return the digest of a tensor that is no parameter or buffer, or raise `Bypass`."""
        _check_readable("an attribute's tensor", tensor)
        key, sha256 = self._checksum_and_digest(tensor)
        self._known_digests[key] = sha256
        return sha256

    def close(self) -> None:
        """End the threads."""
        self._threads.shutdown()

    def _checksum_and_digest(self, tensor: torch.Tensor, key: Checksum | None = None) -> tuple[Checksum, bytes]:
        """Return a tensor's checksum and its digest. `key` is the checksum, if the caller has just taken it."""
        key = key or tensor_checksum(tensor)
        if known_digest := self._known_digests.get(key):
            return key, known_digest
        sha256 = tensor_sha256(tensor)
        if tensor_checksum(tensor) != key:
            raise Bypass("model_changed", "the weights are being changed")
        return key, sha256


def _check_readable(name: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or tensor.is_quantized:
        raise Bypass("weights", f"{name} is quantised, sharded or offloaded, so its content is unknown")
