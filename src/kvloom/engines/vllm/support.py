"""The engines that the connector refuses to run in. `layout.py` refuses kinds of KV."""

import inspect
from typing import Any


def check_engine(config: Any) -> None:
    parallel, model, encoders = config.parallel_config, config.model_config, config.ec_transfer_config
    only_encodes = config.is_mm_encoder_only
    unsupported = {
        "context parallelism": max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1,
        "external_launcher with several ranks, which runs a scheduler in each": (
            parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1
        ),
        "pooling that needs every token's output": model.runner_type == "pooling"
        and not model.is_prefix_caching_supported,
        "an engine that only encodes": only_encodes
        or (encoders and encoders.is_ec_producer and not encoders.is_ec_consumer),
        "MultiConnector, whose other connectors write to blocks unannounced": _inside_multi_connector(),
    }
    for what, found in unsupported.items():
        if found:
            raise ValueError(f"kvloom does not support {what}; run without KVLoomConnector")


def _inside_multi_connector() -> bool:
    """It gives each child a configuration that looks like an only connector's."""
    return any(call.filename.endswith("/multi_connector.py") for call in inspect.stack(0))
