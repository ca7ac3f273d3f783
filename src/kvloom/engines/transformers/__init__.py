"""The connector for Hugging Face transformers: `CachedModel(model).generate(...)` skips the prefill of a cached prefix.

Start at cached_model.py. One call of `generate` goes through these files, in order:

    request.py       reads the call's arguments, and images.py its images
    model_checks.py  identifies the model (inspection/), and shows that it can be resumed (self_test.py)
    batch.py         makes a `Prompt` of each row, and a `Cache` for each of the model's fingerprints
    load.py          loads the hit into the model's KV cache, or blends it (blending.py)
    hit_check.py     computes the hit's last tokens again, and compares their KV
    store.py         stores the new KV, once `generate` has returned

Any step before `generate` may raise `Bypass`, and the call then runs uncached.
"""

from kvloom.engines.transformers.cached_model import CachedModel, ReuseReport

__all__ = ["CachedModel", "ReuseReport"]
