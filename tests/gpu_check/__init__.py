"""`make gpu-check`: the tests and benchmarks of the GPU path. docs/reference/gpu.md says what each check does."""
