"""The benchmarks of `kvloom bench`, and the runs of `kvloom demo`. commands.py says which module each command runs.

A benchmark starts its own servers, and checks what it loads, so that a miss cannot pass for a fast hit.
"""
