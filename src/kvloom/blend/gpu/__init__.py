"""A blend's work on a GPU, where it reads and rotates the engine's pages in place, with no mask and no copy of them.

attention.py        launches the kernels, and tests them at startup; start here
triton_kernels.py   the kernels
"""
