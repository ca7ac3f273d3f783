"""What the first release stored through `CachedModel` and vLLM, opened by a real engine."""

from stored import engines
from vllm_engine import connector


def test_it_hits_in_full_and_only_for_its_tenant(start_vllm, tmp_path):
    transfer = connector(disk=engines.copy_cache(tmp_path / "kv"), **engines.SETTINGS)
    vllm = start_vllm(engines.write_checkpoint(tmp_path / "model"), transfer)
    for salt, hit in ((engines.SALT, 2 * engines.CHUNK), ("tenant B", 0)):
        assert vllm.check(*({"tokens": ids, "cache_salt": salt} for ids in engines.PROMPTS.values())) == [hit, hit]
