"""Which engines the connector supports, as far as their configuration shows it.

A worker checks this before it loads the weights. layout.py refuses what only the model's layers show.
"""

import copy
import re
from typing import Any

import torch

from kvloom.config import Settings, resolve_settings
from kvloom.core.keys import LOSSY_CODECS

CONNECTOR_NAME = "KVLoomConnector"
PLAIN_QUANT_MODES = ("NONE", "FP8_PER_TENSOR")  # in any other mode, a page also has scales or packed values

FAULT = "a fault in kvloom, which is in the log"
WORKER_FAULT = "a fault in kvloom, which is in a worker's log"
CPU_MLA = "MLA on a CPU without AMX, where a hit gives other logits than a cold run"
LOSSY_NEEDS_PLAIN_KV = "a lossy 'codec' must tell tokens from channels, which this KV layout does not show"


class Refusal(ValueError):
    """Stops the engine's start, with a message for its operator. No other error of kvloom's reaches vLLM."""


class Unsupported(Refusal):
    """A refusal whose argument names what is not supported."""

    def __str__(self) -> str:
        return f"kvloom does not support {self.args[0]}; run without {CONNECTOR_NAME}"


def vllm_version() -> str:
    """Return vLLM's version, without a suffix such as '+cpu'."""
    import vllm

    return str(vllm.__version__).partition("+")[0]


def is_vllm_before(major: int, minor: int) -> bool:
    """Return whether vLLM is older than this release."""
    release = tuple(int(number) for number in re.findall(r"\d+", vllm_version())[:2])
    return release < (major, minor)


def uses_legacy_layout_names() -> bool:
    """Return whether this is a release of vLLM whose KV keeps the names under which kvloom first stored it."""
    return vllm_version() in ("0.32.0", "0.35.0")


def device_kind() -> tuple[str, tuple[int, ...] | None]:
    """Return the type of the engine's device and, for a GPU, its compute capability."""
    from vllm.platforms import current_platform

    capability = current_platform.get_device_capability()
    return current_platform.device_name, None if capability is None else tuple(capability)


def find_extra_config(connector: str | None, extra_config: dict[str, Any]) -> dict[str, Any] | None:
    """Return kvloom's `kv_connector_extra_config`, also from inside a `MultiConnector`, or None if it is not used."""
    if connector == CONNECTOR_NAME:
        return extra_config
    if connector != "MultiConnector":
        return None
    for child in extra_config.get("connectors", ()):
        found = find_extra_config(child.get("kv_connector"), child.get("kv_connector_extra_config") or {})
        if found is not None:
            return found
    return None


def connector_settings(extra_config: dict[str, Any]) -> Settings:
    """Return the settings that a connector with this `kv_connector_extra_config` will have, or raise `Refusal`."""
    overrides = dict(extra_config)
    settings_file = overrides.pop("config", None)
    try:
        return resolve_settings(overrides, settings_file).settings
    except ValueError as error:
        raise Refusal(str(error)) from None


def check_engine(config: Any, settings: Settings) -> None:
    """Raise `Refusal` if no hit could be right in an engine with this `VllmConfig`."""
    parallel = config.parallel_config
    model = config.model_config
    ec_transfer = config.ec_transfer_config
    if config.kv_transfer_config.kv_connector == "MultiConnector" and is_vllm_before(0, 35):
        raise Unsupported("MultiConnector before vLLM 0.35, which gives one connector's handshake to all")
    if parallel.prefill_context_parallel_size > 1:
        raise Unsupported("prefill context parallelism, whose ranks vLLM does not tell apart for a connector")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise Unsupported("external_launcher with several ranks, which runs a scheduler in each")
    if model.runner_type == "pooling" and not model.is_prefix_caching_supported:
        raise Unsupported("pooling that needs every token's output")
    if config.is_mm_encoder_only or (ec_transfer and ec_transfer.is_ec_producer and not ec_transfer.is_ec_consumer):
        raise Unsupported("an engine that only encodes")
    if getattr(config.attention_config, "hisparse_config", None) is not None:
        raise Unsupported("HiSparse, which keeps KV in a host pool of its own")
    if model.is_hybrid and config.speculative_config is not None and is_vllm_before(0, 36):
        raise Unsupported("recurrent state under speculative decoding before vLLM 0.36")
    if settings.codec in LOSSY_CODECS and _has_opaque_pages(config):
        raise Refusal(LOSSY_NEEDS_PLAIN_KV)
    if not config.cache_config.enable_prefix_caching:
        _check_engine_without_prefix_caching(config)


def _check_engine_without_prefix_caching(config: Any) -> None:
    model = config.model_config
    if model.use_mla and config.device_config.device_type == "cpu" and not torch.cpu._is_amx_tile_supported():
        raise Unsupported(CPU_MLA)
    if _model_forbids_prefix_caching(config):
        raise Unsupported(f"{model.architecture}, for which vLLM turns its own prefix caching off")
    if model.is_hybrid or model.is_attention_free:
        raise Unsupported("recurrent state without --enable-prefix-caching, as vLLM then keeps no state to resume from")


def _has_opaque_pages(config: Any) -> bool:
    """Return whether the configuration alone shows that attention KV cannot be copied token by token."""
    from vllm.v1.kv_cache_interface import get_kv_quant_mode

    is_packed = get_kv_quant_mode(config.cache_config.cache_dtype).name not in PLAIN_QUANT_MODES
    return is_packed or bool(config.parallel_config.decode_context_parallel_size > 1)


def _model_forbids_prefix_caching(config: Any) -> bool:
    """Return whether it was vLLM that turned prefix caching off, as it does where KV depends on later tokens."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP

    model_hook = MODELS_CONFIG_MAP.get(config.model_config.architecture)
    if model_hook is None:
        return False

    def accepts(*, enable_prefix_caching: bool) -> bool:
        """Run the model's hook again on a copy of the configuration, and return whether it keeps the setting."""
        trial = copy.copy(config)
        for name, part in vars(config).items():
            if name == "compilation_config":  # it has the model's layers, which must not be copied
                setattr(trial, name, copy.copy(part))
            elif name.endswith("_config"):
                setattr(trial, name, copy.deepcopy(part))
        trial.cache_config.enable_prefix_caching = enable_prefix_caching
        try:
            model_hook.verify_and_update_config(trial)
        except (ValueError, AssertionError, NotImplementedError):
            return False
        return bool(trial.cache_config.enable_prefix_caching == enable_prefix_caching)

    return not accepts(enable_prefix_caching=True) and accepts(enable_prefix_caching=False)
