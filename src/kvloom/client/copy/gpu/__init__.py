"""Copies between a GPU's pages and the arena. docs/reference/gpu.md describes the path.

staging.py         the staging buffers, and the order of a copy against the engine's work; start here
triton_copy.py     queues a copy as DMA calls and launches of the kernel in triton_kernels.py
torch_copy.py      queues a copy with torch alone, where Triton cannot be used
driver.py          calls CUDA's driver without the GIL
page_lock.py       page-locks the arena, so that DMA can reach it
"""
