"""TensorRT-LLM: a KV cache connector. It has not run on the engine; docs/reference/trtllm.md says what it rests on."""

from kvloom.engines.trtllm.connector import KVLoomScheduler, KVLoomWorker

__all__ = ["KVLoomScheduler", "KVLoomWorker"]
