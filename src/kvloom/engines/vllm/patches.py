"""All that kvloom patches in vLLM, to hear of what vLLM tells no connector.

A wrapped method does what it did before. Each function here returns whether it could wrap, and its caller falls back to
what is safe if not. No error of a hook reaches vLLM, but for a `Refusal` at the start.
"""

import functools
import importlib
import inspect
import logging
import weakref
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from kvloom.engines.vllm.config_files import around_model_config
from kvloom.engines.vllm.support import Refusal, check_engine, find_extra_config, settings_of

log = logging.getLogger("kvloom")

Arguments = dict[str, Any]
# It gets a call's arguments, and yields once: for the call, whose result it is sent. It may return another result.
Hook = Callable[[Arguments], Generator[None, Any, Any]]


class EngineListener(Protocol):
    def on_sleep(self, resets_connector: bool) -> None:
        """vLLM begins to go to sleep, or with False has ended that."""

    def on_encoder_cache_reset(self) -> None: ...

    def on_worker_call(self, is_for_sleep: bool) -> None:
        """The workers are about to run code that is not vLLM's own, or to sleep."""

    def on_request_in_process(self) -> None:
        """A program that shares the engine's process, and so can reach the model, adds a request."""


class WorkerListener(Protocol):
    def attach(self, worker: Any) -> None:
        """The worker is about to ask the connector for its handshake."""

    def loading_adapter(self, lora: Any, lora_config: Any) -> Callable[[], None]:
        """Return what to call once the adapter is loaded."""


_engine_listeners: weakref.WeakSet[EngineListener] = weakref.WeakSet()
_worker_listeners: weakref.WeakSet[WorkerListener] = weakref.WeakSet()


def wrap(owner: Any, name: str, hook: Hook, *, parameters: Sequence[str] = (), otherwise: str) -> bool:
    """Run `hook` around each call of a method, which must have these `parameters`.

    `owner` is an object, or a class by its full name. `otherwise` says what follows if the method has changed.
    """
    label = owner if isinstance(owner, str) else type(owner).__name__
    try:
        if isinstance(owner, str):
            module, _, kind = owner.rpartition(".")
            owner = getattr(importlib.import_module(module), kind)
        method = getattr(owner, name)
        signature = inspect.signature(method)
        if missing := set(parameters) - signature.parameters.keys():
            raise TypeError(f"it takes no {min(missing)!r}")
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        log.warning("this vLLM's %s.%s is missing or has changed (%s), so %s", label, name, error, otherwise)
        return False

    def advance(running: Generator[None, Any, Any], result: Any) -> Any:
        try:
            running.send(result)
        except StopIteration as end:
            return result if end.value is None else end.value
        except Refusal:
            raise
        except Exception:  # the engine boundary
            log.exception("a fault in kvloom, around vLLM's %s.%s", label, name)
        return result

    @functools.wraps(method)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        running = hook(signature.bind(*args, **kwargs).arguments)
        advance(running, None)
        try:
            return advance(running, method(*args, **kwargs))
        finally:
            running.close()

    setattr(owner, name, wrapped)
    return True


def call_before(owner: Any, name: str, notice: Callable[[], None], *, otherwise: str) -> bool:
    def hook(_: Arguments) -> Generator[None, Any, None]:
        notice()
        yield

    return wrap(owner, name, hook, otherwise=otherwise)


def prepare_workers() -> None:
    """Make a worker that will run the connector check its engine, take GPU memory, and follow the weights' load."""

    def init_device(arguments: Arguments) -> Generator[None, Any, None]:
        config = arguments["self"].vllm_config
        transfer = config.kv_transfer_config
        extra_config = transfer and find_extra_config(transfer.kv_connector, transfer.kv_connector_extra_config)
        if extra_config is None:
            return
        settings = settings_of(extra_config)
        check_engine(config, settings)
        yield
        from kvloom.engines.vllm.gpu_memory import leave_room
        from kvloom.engines.vllm.loads import follow_loads

        follow_loads(config, arguments["self"].worker)
        leave_room(arguments["self"].worker, settings)

    otherwise = "kvloom takes its GPU memory late, and may not get it"
    wrap("vllm.v1.worker.worker_base.WorkerWrapperBase", "init_device", init_device, otherwise=otherwise)
    otherwise = "KV is reused only within this run of the engine"
    wrap("vllm.config.model.ModelConfig", "__post_init__", around_model_config, otherwise=otherwise)


def listen_to_engine(listener: EngineListener, config: Any) -> bool:
    """Return whether it will hear of all code that could edit the weights."""
    from vllm.v1.executor.abstract import Executor

    _engine_listeners.add(listener)
    _wrap_engine_core()
    return _wrap_executor(Executor.get_class(config)) and _wrap_client()


def listen_to_worker(listener: WorkerListener) -> tuple[bool, bool]:
    """Return whether it will hear of the handshake, and whether of adapters."""
    _worker_listeners.add(listener)
    return _wrap_worker()


def find_outer_connector() -> Any:
    """Return the outermost `MultiConnector` that is building the caller, if any.

    It gives each child a copy of the configuration, which looks like that of an only connector.
    """
    callers = [call.frame.f_locals.get("self") for call in inspect.stack(0) if call.function == "__init__"]
    outer = [one for one in callers if any(kind.__name__ == "MultiConnector" for kind in type(one).__mro__)]
    return outer[-1] if outer else None


@functools.cache
def _wrap_engine_core() -> None:
    def tell_sleep(resets_connector: bool) -> None:
        for listener in _engine_listeners:
            listener.on_sleep(resets_connector)

    def sleep(arguments: Arguments) -> Generator[None, Any, None]:
        tell_sleep(arguments.get("level", 1) >= 1 and arguments.get("reset_connector", True))
        asleep = None
        try:
            asleep = yield
        finally:
            if isinstance(asleep, Future):  # it waits for running requests first
                asleep.add_done_callback(lambda _: tell_sleep(False))
            else:
                tell_sleep(False)

    def reset_encoder_cache(_: Arguments) -> Generator[None, Any, None]:
        yield
        for listener in _engine_listeners:
            listener.on_encoder_cache_reset()

    core = "vllm.v1.engine.core.EngineCore"
    wrap(core, "sleep", sleep, parameters=["level"], otherwise="sleep counts as a change of the weights")
    otherwise = "after a change of the weights, requests with media are not saved"
    wrap(core, "reset_encoder_cache", reset_encoder_cache, otherwise=otherwise)


@functools.cache
def _wrap_executor(executor: type) -> bool:
    from vllm.v1.worker.gpu_worker import Worker

    # A worker extension becomes a base of the class, so its methods are in no class of vLLM's.
    own = {name for kind in Worker.__mro__ if kind.__module__.startswith("vllm.") for name in vars(kind)}
    harmless = own - {"apply_model", "update_config", "sleep"}

    def collective_rpc(arguments: Arguments) -> Generator[None, Any, None]:
        method = arguments["method"]
        if not (isinstance(method, str) and method in harmless):
            for listener in _engine_listeners:
                listener.on_worker_call(is_for_sleep=method == "sleep")
        yield

    otherwise = "KV is reused only within this run of the engine"
    return wrap(executor, "collective_rpc", collective_rpc, parameters=["method"], otherwise=otherwise)


@functools.cache
def _wrap_client() -> bool:
    def tell() -> None:
        for listener in _engine_listeners:
            listener.on_request_in_process()

    otherwise = "KV is reused only within this run of the engine"
    return call_before("vllm.v1.engine.core_client.InprocClient", "add_request", tell, otherwise=otherwise)


@functools.cache
def _wrap_worker() -> tuple[bool, bool]:
    def handshake(arguments: Arguments) -> Generator[None, Any, None]:
        for listener in _worker_listeners:
            listener.attach(arguments["self"])
        yield

    def load_adapter(arguments: Arguments) -> Generator[None, Any, None]:
        lora, lora_config = arguments["lora_request"], arguments["self"].lora_config
        when_loaded = [listener.loading_adapter(lora, lora_config) for listener in _worker_listeners]
        yield
        for tell in when_loaded:
            tell()

    hears_handshake = wrap(
        "vllm.v1.worker.gpu_worker.Worker",  # the CPU's worker is one too
        "get_kv_connector_handshake_metadata",
        handshake,
        otherwise="the weights cannot be watched, and nothing is cached",
    )
    hears_adapters = wrap(
        "vllm.lora.worker_manager.WorkerLoRAManager",
        "_load_adapter",
        load_adapter,
        parameters=["lora_request"],
        otherwise="requests with an adapter are not cached",
    )
    return hears_handshake, hears_adapters
