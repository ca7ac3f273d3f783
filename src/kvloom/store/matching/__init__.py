"""Finds stored text at any position of a prompt, for blending. It needs no torch, and knows nothing of KV.

    matcher.py   keeps the index in step with the store, and queries it on a thread
    index.py     `TextIndex`, which owns the arrays
    kernels.py   the algorithm, compiled by numba

This module has only constants, so that the daemon can use them without importing numba.
"""

WINDOW_TOKENS = 16  # the tokens that one hash covers
RUN_WINDOWS = 32  # of any so many windows in a row, at least one is an anchor
MIN_MATCH_TOKENS = 32  # a shorter match saves less than the recomputation at its boundaries costs
