"""All that kvloom patches in vLLM, to learn what vLLM tells no connector. docs/vllm-connector.md has the list.

A patched method does what it did before. If a method is missing or has changed, the log says so, and the caller falls
back to what is safe.

Invariant: no error of a hook reaches vLLM, except a `Refusal` while the engine starts.
"""

import contextlib
import functools
import importlib
import inspect
import logging
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol

from kvloom.engines.vllm.startup.support import Refusal

log = logging.getLogger("kvloom")

# A hook is a generator function that gets a call's arguments by name. It yields once, to let the call run, and is sent
# the call's result. It may return another result.
Arguments = dict[str, Any]
HookRun = Generator[None, Any, Any]

WORKER = "vllm.v1.worker.gpu_worker.Worker"  # the CPU's worker is a subclass
ENGINE_CORE = "vllm.v1.engine.core.EngineCore"
DEFAULT_LOADER = "vllm.model_executor.model_loader.default_loader.DefaultModelLoader"
RUNAI_LOADER = "vllm.model_executor.model_loader.runai_streamer_loader.RunaiModelStreamerLoader"
SHARDED_LOADER = "vllm.model_executor.model_loader.sharded_state_loader.ShardedStateLoader"
TENSORIZER_LOADER = "vllm.model_executor.model_loader.tensorizer_loader.TensorizerLoader"
KNOWN_LOADERS = (DEFAULT_LOADER, RUNAI_LOADER, SHARDED_LOADER, TENSORIZER_LOADER)
WEIGHT_UPDATE_METHODS = ("reload_weights", "reset_weights", "update_weights", "finish_weight_update")
KV_CACHE_UNMAP_METHODS = ("sleep", "discard")

ONLY_THIS_RUN = "KV is reused only within this run of the engine"
LATE_GPU_MEMORY = "kvloom takes its GPU memory late, and may not get it"


# As the engine starts


def around_model_config(context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Build each `ModelConfig` inside `context(model_config)`."""
    _patch("vllm.config.model.ModelConfig", "__post_init__", _hook_from_context(context), otherwise=ONLY_THIS_RUN)


def around_init_device(context: Callable[[Any], AbstractContextManager[None]]) -> None:
    """Give each worker its device inside `context(worker_wrapper)`."""
    owner = "vllm.v1.worker.worker_base.WorkerWrapperBase"
    _patch(owner, "init_device", _hook_from_context(context), otherwise=LATE_GPU_MEMORY)


def adjust_available_memory(worker: Any, adjust: Callable[[int, bool], int]) -> None:
    """Pass the bytes that a worker has for its KV cache through `adjust(available_bytes, is_sized_by_user)`."""

    def hook(_: Arguments) -> HookRun:
        is_sized_by_user = bool(worker.vllm_config.cache_config.kv_cache_memory_bytes)  # measuring may fill this in
        available_bytes = yield
        return adjust(available_bytes, is_sized_by_user)

    _patch(worker, "determine_available_memory", hook, otherwise=LATE_GPU_MEMORY)


class LoaderListener(Protocol):
    """Follows vLLM's model loaders in a worker."""

    def loading(self, loader: Any, model: Any, model_config: Any) -> AbstractContextManager[None]:
        """Return the context in which a loader loads a model's weights."""

    def on_files_chosen(self, loader: Any, chosen: Any) -> None:
        """Take what a loader's `_prepare_weights` returned. The files have been downloaded, and are opened next."""

    def wrap_weights_iterator(self, loader: Any, weights: Any) -> Any:
        """Return the iterator of named tensors that a loader is to read in place of `weights`."""

    def on_model_loaded(self, worker: Any) -> None:
        """Take the worker whose `load_model`, as vLLM defines it, has returned."""


@functools.cache
def listen_to_loaders(get_listener: Callable[[], LoaderListener | None]) -> None:
    """Tell the listener that `get_listener` returns at the time, if any, of each load of weights."""

    def load_weights(arguments: Arguments) -> HookRun:
        if listener := get_listener():
            with listener.loading(arguments["self"], arguments["model"], arguments["model_config"]):
                yield

    def prepare_weights(arguments: Arguments) -> HookRun:
        chosen = yield
        if listener := get_listener():
            listener.on_files_chosen(arguments["self"], chosen)

    def get_weights_iterator(arguments: Arguments) -> HookRun:
        weights = yield
        listener = get_listener()
        return listener.wrap_weights_iterator(arguments["self"], weights) if listener else weights

    def load_model(arguments: Arguments) -> HookRun:
        yield
        if listener := get_listener():
            listener.on_model_loaded(arguments["self"])

    otherwise = "the KV of a model that it loads is reused only within this run of the engine"
    for loader in KNOWN_LOADERS:
        _patch(loader, "load_weights", load_weights, parameters=["model", "model_config"], otherwise=otherwise)
    for loader in (DEFAULT_LOADER, RUNAI_LOADER):
        _patch(loader, "_prepare_weights", prepare_weights, otherwise=otherwise)
    for loader in (DEFAULT_LOADER, RUNAI_LOADER, TENSORIZER_LOADER):
        _patch(loader, "_get_weights_iterator", get_weights_iterator, otherwise=otherwise)
    otherwise = "changes that a worker class makes to the weights as it starts go unseen"
    _patch(WORKER, "load_model", load_model, otherwise=otherwise)


# In the scheduler's process


class EngineListener(Protocol):
    """Follows what could change the weights, or empty vLLM's caches."""

    def on_sleep(self, *, will_reset_connector: bool) -> None:
        """Called as vLLM begins to go to sleep, and again with False once it is asleep."""

    def on_encoder_cache_reset(self) -> None:
        """Called when vLLM has emptied its encoder cache."""

    def on_worker_call(self, *, is_sleep: bool) -> None:
        """Called before the workers sleep, or run code that is not vLLM's own."""

    def on_in_process_request(self) -> None:
        """Called when a program that shares the engine's process, and so can reach the model, adds a request."""


_engine_listeners: weakref.WeakSet[EngineListener] = weakref.WeakSet()


def listen_to_engine(listener: EngineListener, config: Any) -> bool:
    """Add a listener. Return whether it will be told of all code that could edit the weights."""
    from vllm.v1.executor.abstract import Executor

    _engine_listeners.add(listener)
    _patch_engine_core()
    return _patch_executor(Executor.get_class(config)) and _patch_in_process_client()


def listen_to_prefix_cache_reset(
    kv_cache_manager: Any, *, during: Callable[[], AbstractContextManager[None]], on_reset: Callable[[], None]
) -> None:
    """Try each reset of vLLM's prefix cache inside `during()`, and call `on_reset` if it succeeds."""

    def hook(_: Arguments) -> HookRun:
        with during():
            was_reset = yield
        if was_reset:
            on_reset()

    otherwise = "after a change of the weights, requests that hit vLLM's own cache are not saved"
    _patch(kv_cache_manager, "reset_prefix_cache", hook, otherwise=otherwise)


def wrap_allocations(block_pool: Any, wrapper: Callable[..., Any]) -> bool:
    """Have vLLM call `wrapper(get_new_blocks, ...)`, which must not raise. Return whether that was possible.

    This is no hook like the others, as binding their arguments would slow down every step.
    """
    if not hasattr(block_pool, "get_new_blocks"):
        return False
    block_pool.get_new_blocks = functools.partial(wrapper, block_pool.get_new_blocks)
    return True


@functools.cache
def _patch_engine_core() -> None:
    def notify_sleep(*, will_reset_connector: bool) -> None:
        for listener in _engine_listeners:
            listener.on_sleep(will_reset_connector=will_reset_connector)

    def sleep(arguments: Arguments) -> HookRun:
        notify_sleep(will_reset_connector=arguments.get("level", 1) >= 1 and arguments.get("reset_connector", True))
        result = None
        try:
            result = yield
        finally:
            if isinstance(result, Future):  # vLLM waits for its running requests first
                result.add_done_callback(lambda _: notify_sleep(will_reset_connector=False))
            else:
                notify_sleep(will_reset_connector=False)

    def reset_encoder_cache(_: Arguments) -> HookRun:
        yield
        for listener in _engine_listeners:
            listener.on_encoder_cache_reset()

    _patch(ENGINE_CORE, "sleep", sleep, parameters=["level"], otherwise="sleep counts as a change of the weights")
    otherwise = "after a change of the weights, requests with media are not saved"
    _patch(ENGINE_CORE, "reset_encoder_cache", reset_encoder_cache, otherwise=otherwise)


@functools.cache
def _patch_executor(executor_class: type) -> bool:
    from vllm.v1.worker.gpu_worker import Worker

    # A worker extension becomes a base of `Worker`, so its methods are in no class of vLLM's.
    vllm_methods = {name for base in Worker.__mro__ if base.__module__.startswith("vllm.") for name in vars(base)}
    harmless_methods = vllm_methods - {"apply_model", "update_config", "sleep"}

    def collective_rpc(arguments: Arguments) -> HookRun:
        method = arguments["method"]
        if not (isinstance(method, str) and method in harmless_methods):
            for listener in _engine_listeners:
                listener.on_worker_call(is_sleep=method == "sleep")
        yield

    return _patch(executor_class, "collective_rpc", collective_rpc, parameters=["method"], otherwise=ONLY_THIS_RUN)


@functools.cache
def _patch_in_process_client() -> bool:
    def notify() -> None:
        for listener in _engine_listeners:
            listener.on_in_process_request()

    return _call_before("vllm.v1.engine.core_client.InprocClient", "add_request", notify, otherwise=ONLY_THIS_RUN)


# In a worker


class HandshakeListener(Protocol):
    """Needs vLLM's worker, which a connector is not given."""

    def on_handshake(self, worker: Any) -> None:
        """Called before the worker asks the connector for its handshake."""


class AdapterListener(Protocol):
    """Follows the LoRA adapters that a worker loads."""

    def loading_adapter(self, lora_request: Any, lora_config: Any) -> AbstractContextManager[None]:
        """Return the context in which the worker loads an adapter."""


_handshake_listeners: weakref.WeakSet[HandshakeListener] = weakref.WeakSet()
_adapter_listeners: weakref.WeakSet[AdapterListener] = weakref.WeakSet()


def listen_to_handshake(listener: HandshakeListener) -> bool:
    """Add a listener. Return whether it will be called."""
    _handshake_listeners.add(listener)
    return _patch_handshake()


def listen_to_adapter_loads(listener: AdapterListener) -> bool:
    """Add a listener. Return whether it will be called."""
    _adapter_listeners.add(listener)
    return _patch_adapter_loads()


def call_before_weight_updates(worker: Any, models: Sequence[Any], callback: Callable[[], None]) -> bool:
    """Call back before vLLM writes new weights. Return whether every method that does so could be patched."""
    methods = [(worker, name) for name in WEIGHT_UPDATE_METHODS]
    # The worker extensions of RL frameworks call a model's own `load_weights`.
    methods += [(model, "load_weights") for model in models if hasattr(model, "load_weights")]
    patched = [_call_before(owner, name, callback, otherwise=ONLY_THIS_RUN) for owner, name in methods]
    return all(patched)


def call_before_kv_cache_unmaps(worker: Any, callback: Callable[[], None]) -> bool:
    """Call back before vLLM gives up its KV cache's bytes. Return whether every such method could be patched."""
    otherwise = "nothing is cached in an engine that can sleep"
    patched = [_call_before(worker, name, callback, otherwise=otherwise) for name in KV_CACHE_UNMAP_METHODS]
    return all(patched)


@contextlib.contextmanager
def replace_forward(modules: Sequence[Any], forward: Callable[..., Any]) -> Iterator[None]:
    """During the `with` block, have each module call `forward(index, module, ...)` in place of its own."""
    with contextlib.ExitStack() as restore:
        for index, module in enumerate(modules):
            module.forward = functools.partial(forward, index, module)
            restore.callback(delattr, module, "forward")
        yield


@functools.cache
def _patch_handshake() -> bool:
    def hook(arguments: Arguments) -> HookRun:
        for listener in _handshake_listeners:
            listener.on_handshake(arguments["self"])
        yield

    otherwise = "the weights cannot be watched, and nothing is cached"
    return _patch(WORKER, "get_kv_connector_handshake_metadata", hook, otherwise=otherwise)


@functools.cache
def _patch_adapter_loads() -> bool:
    def hook(arguments: Arguments) -> HookRun:
        lora_config = arguments["self"].lora_config
        with contextlib.ExitStack() as contexts:
            for listener in _adapter_listeners:
                contexts.enter_context(listener.loading_adapter(arguments["lora_request"], lora_config))
            yield

    owner = "vllm.lora.worker_manager.WorkerLoRAManager"
    otherwise = "requests with an adapter are not cached"
    return _patch(owner, "_load_adapter", hook, parameters=["lora_request"], otherwise=otherwise)


# How a method is patched


def _patch(
    owner: Any, name: str, hook: Callable[[Arguments], HookRun], *, parameters: Sequence[str] = (), otherwise: str
) -> bool:
    """Run `hook` around each call of a method, which must have these `parameters`. Return whether that was possible.

    `owner` is an object, or the full name of a class. `otherwise` tells the log what follows if it was not.
    """
    owner_name = owner if isinstance(owner, str) else type(owner).__name__
    try:
        if isinstance(owner, str):
            module_name, _, class_name = owner.rpartition(".")
            owner = getattr(importlib.import_module(module_name), class_name)
        method = getattr(owner, name)
        signature = inspect.signature(method)
        if missing := set(parameters) - signature.parameters.keys():
            raise TypeError(f"it takes no {min(missing)!r}")
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        log.warning("this vLLM's %s.%s is missing or has changed (%s), so %s", owner_name, name, error, otherwise)
        return False

    def resume(hook_run: HookRun, result: Any) -> Any:
        """Run the hook to its `yield` or its end, and return the result that the caller is to get."""
        try:
            hook_run.send(result)
        except StopIteration as end:
            return result if end.value is None else end.value
        except Refusal:
            raise
        except Exception:  # the engine boundary
            log.exception("a fault in kvloom, around vLLM's %s.%s", owner_name, name)
        return result

    @functools.wraps(method)
    def patched_method(*args: Any, **kwargs: Any) -> Any:
        hook_run = hook(signature.bind(*args, **kwargs).arguments)
        resume(hook_run, None)
        try:
            return resume(hook_run, method(*args, **kwargs))
        finally:
            hook_run.close()

    setattr(owner, name, patched_method)
    return True


def _call_before(owner: Any, name: str, callback: Callable[[], None], *, otherwise: str) -> bool:
    def hook(_: Arguments) -> HookRun:
        callback()
        yield

    return _patch(owner, name, hook, otherwise=otherwise)


def _hook_from_context(context: Callable[[Any], AbstractContextManager[None]]) -> Callable[[Arguments], HookRun]:
    def hook(arguments: Arguments) -> HookRun:
        with context(arguments["self"]):
            yield

    return hook
