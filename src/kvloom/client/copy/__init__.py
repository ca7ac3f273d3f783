"""Copies between an engine's pages and the arena, on a CPU or a GPU.

An entry in the arena is made of parts. A part is one head of one layer: its K as [token, dim], and then its V. Parts
are numbered by head, and within a head by layer. Each rank copies only the parts that its pages have.

    plan.py      what one copy moves: the address of each part, and its positions in the prompt
    copier.py    runs a plan, on CPU threads or on a GPU
    cpu.py       the CPU's kernels, which are built on the instructions in simd.py
    streams.py   ordering against a GPU's other work
    gpu/         staging buffers, DMA and the GPU's kernels
"""
