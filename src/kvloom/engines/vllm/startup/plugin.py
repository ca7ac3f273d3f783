"""What vLLM's plugin mechanism runs in each of its processes, long before a connector is built."""

import contextlib
from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from kvloom.engines.vllm import patches
from kvloom.engines.vllm.identity.config_files import recording_config_files
from kvloom.engines.vllm.startup.support import CONNECTOR_NAME, check_engine, connector_settings, find_extra_config


def register_connector(module_path: str) -> None:
    """Register the connector under its name, and patch what happens before vLLM builds one."""
    if CONNECTOR_NAME in KVConnectorFactory._registry:
        return
    KVConnectorFactory.register_connector(CONNECTOR_NAME, module_path, CONNECTOR_NAME)
    patches.around_init_device(_preparing_worker)
    patches.around_model_config(recording_config_files)


@contextlib.contextmanager
def _preparing_worker(worker_wrapper: Any) -> Iterator[None]:
    """Check the engine before a worker gets its device. Then follow its loaders, and reserve GPU memory."""
    config = worker_wrapper.vllm_config
    transfer = config.kv_transfer_config
    extra_config = find_extra_config(transfer.kv_connector, transfer.kv_connector_extra_config) if transfer else None
    if extra_config is None:
        yield
        return
    settings = connector_settings(extra_config)
    check_engine(config, settings)
    yield
    # These are imported late, so that an engine that does not use the connector never loads them.
    from kvloom.engines.vllm.identity.loaders import follow_startup_loads
    from kvloom.engines.vllm.startup.gpu_memory import reserve_gpu_memory
    from kvloom.engines.vllm.startup.memory import with_default_memory

    follow_startup_loads(config, worker_wrapper.worker)
    # The pool has no size yet, so the default of `memory` is taken at its largest.
    largest = connector_settings(with_default_memory(extra_config, config, kv_cache_config=None))
    reserve_gpu_memory(worker_wrapper.worker, largest)
