"""vLLM's CUDA wheel with no GPU. It chooses backends, specs, groups and tensors as on an H100 or a B200.

`make test-dry-gpu` runs these tests, and `python -m dry_gpu` tries single models. The device is faked for the whole
process, so they run alone.

- `fake_device`: makes vLLM believe in the GPU.
- `models`: the model set-ups.
- `engine`: vLLM's engine core, scheduler and executor, and what tests do with them.
- `worker`: vLLM's GPU worker, which calls the connector's hooks.
- `runner`, `layers`, `pages` and `context`: in place of a forward pass, a check of every byte that it would read.
- `repeat`: the check of a model family, which is run both on vLLM's own prefix cache and on kvloom.
"""
