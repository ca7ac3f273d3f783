"""Copies between a GPU's pages and the arena. docs/reference/gpu.md describes the path.

`staging.py` orders a copy against the engine's work. `triton_copy.py` queues it, or `torch_copy.py` without Triton.
"""
