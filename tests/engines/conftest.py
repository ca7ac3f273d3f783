from importlib.util import find_spec

collect_ignore = [] if find_spec("vllm") else ["vllm"]  # `make test-vllm` builds the engine and runs these
