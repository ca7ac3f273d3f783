"""The connector for vLLM: `--kv-transfer-config '{"kv_connector": "KVLoomConnector", "kv_role": "kv_both"}'`.

A request passes through the modules of this folder, starting at connector.py. `startup/` runs once, `identity/`
fingerprints what KV depends on, and `features/` has what only some requests use. docs/vllm-connector.md is the guide.

vLLM imports this package as a plugin in every process, so nothing else is imported until it is needed.
"""


def register() -> None:
    """Register the connector with vLLM. This is the plugin's entry point."""
    from kvloom.engines.vllm.startup.plugin import register_connector

    register_connector(module_path=__name__)


def __getattr__(name: str) -> object:
    if name != "KVLoomConnector":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvloom.engines.vllm.connector import KVLoomConnector

    return KVLoomConnector
