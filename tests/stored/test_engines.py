"""What the first release stored through `CachedModel` and vLLM. `tests/engines/vllm` opens it with vLLM."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from kvloom.engines.transformers import CachedModel

import tiny
from stored import engines


@pytest.mark.parametrize(("seed", "hit"), [(0, 2 * engines.CHUNK), (1, 0)], ids=["same weights", "other weights"])
def test_it_hits_in_full_in_transformers(tmp_path, seed, hit):
    model = AutoModelForCausalLM.from_pretrained(engines.write_checkpoint(tmp_path / "model", seed))
    with CachedModel(model, disk=engines.copy_cache(tmp_path / "kv"), **engines.SETTINGS) as cached:
        hits = [tiny.check(cached, torch.tensor([ids]), salt=engines.SALT) for ids in engines.PROMPTS.values()]
    assert hits == [hit, hit]
