"""vLLM: `--kv-transfer-config '{"kv_connector": "KVLoomConnector", "kv_role": "kv_both"}'`.

vLLM imports this package as a plugin in every process, so the connector itself loads on first use.
"""

import importlib

NAME = "KVLoomConnector"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    from kvloom.engines.vllm.patches import prepare_workers

    if NAME not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(NAME, __name__, NAME)
        prepare_workers()


def __getattr__(name: str) -> object:
    if name != NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.connector"), NAME)
