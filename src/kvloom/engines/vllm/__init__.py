"""vLLM: `--kv-transfer-config '{"kv_connector": "KVLoomConnector", "kv_role": "kv_both"}'`.

vLLM imports this package as a plugin in every process, so the connector itself loads on first use.
"""

import functools
import importlib
import logging
from typing import Any

NAME = "KVLoomConnector"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if NAME in KVConnectorFactory._registry:
        return
    KVConnectorFactory.register_connector(NAME, __name__, NAME)
    try:
        _wrap_init_device()
    except (ImportError, AttributeError) as error:
        logging.getLogger("kvloom").warning("cannot take GPU memory before this vLLM sizes its KV cache: %s", error)


def _wrap_init_device() -> None:
    """Make a worker that will run the connector leave room for it. Other workers are not affected."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init_device = WorkerWrapperBase.init_device

    @functools.wraps(init_device)
    def init_and_leave_room(wrapper: Any) -> None:
        init_device(wrapper)
        if getattr(wrapper.vllm_config.kv_transfer_config, "kv_connector", None) == NAME:
            from kvloom.engines.vllm.gpu_memory import leave_room

            leave_room(wrapper.worker)

    WorkerWrapperBase.init_device = init_and_leave_room


def __getattr__(name: str) -> object:
    if name != NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.connector"), NAME)
