"""The KV cache connector for TensorRT-LLM. It is the shortest connector, and the one to copy for a new engine.

It has not run on the engine, only against a mock of its interface. docs/reference/trtllm.md says what it rests on.

At the start:

1. support.py refuses an engine or a model whose KV could come out wrong.
2. identity.py gives the model its fingerprint, from all that shapes its KV.
3. worker.py describes the engine's KV pool as `Pages`, and opens the `Cache`.

For each request:

4. prompts.py turns the request into a `Prompt`, or bypasses the cache if it cannot be identified.
5. scheduler.py looks the prompt up, and tells the workers what to load and store in each step.
6. worker.py copies, on every rank.

The engine cannot be told that a load failed. So a lookup promises only what rank 0 has leased in RAM, and a rank whose
own load then falls short gets the bytes from rank 0. An engine that can recompute after a failed load needs neither,
only `Cache.lookup` and `Cache.retrieve`.
"""

from kvloom.engines.trtllm.scheduler import KVLoomScheduler
from kvloom.engines.trtllm.worker import KVLoomWorker

__all__ = ["KVLoomScheduler", "KVLoomWorker"]
