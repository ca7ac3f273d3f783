"""A tensor's checksum is part of the keys of multimodal prompts, by its repr."""

import torch
import xxhash

from kvloom.engines.identity import tensor_checksum


def test_the_repr_of_a_checksum_is_stable():
    # Users' disks have keys that were made from this text.
    content_hash = xxhash.xxh3_128_digest(bytes(range(6)))
    tensor = torch.arange(6, dtype=torch.uint8).view(2, 3)
    assert repr(tensor_checksum(tensor)) == f"(torch.uint8, torch.Size([2, 3]), True, {content_hash!r})"
