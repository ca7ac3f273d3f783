"""vLLM's CUDA wheel with no GPU: it chooses backends, groups and tensors as on an H100, and computes nothing.

`make test-dry-gpu` runs these tests. The device is faked for the whole process, so they run alone.
"""
