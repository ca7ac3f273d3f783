"""transformers and vLLM, as `bench/blend.py` drives them. Nothing is saved but what is warmed."""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from kvloom.cli.bench.demo import Clock, load_model
from kvloom.core.keys import TAIL_STEP
from kvloom.engines.transformers import CachedModel
from kvloom.engines.transformers.buffers import Buffers
from kvloom.engines.transformers.probe import CACHE_ARGUMENT

NEW_TOKENS = 16
Setting = tuple[str, float]  # a selector and a ratio


@dataclass(frozen=True, slots=True)
class Reply:
    first_token_s: float
    tokens: list[int]  # the greedy answer
    logits: torch.Tensor  # [token, vocabulary], along the reference answer
    blended: int
    recomputed: int


class Engine(Protocol):
    def warm(self, tokens: list[int]) -> None: ...

    def ask(self, tokens: list[int], setting: Setting | None, reference: list[int] | None) -> Reply:
        """With no setting, it is a full prefill, whose answer is the reference."""


class Transformers:
    def __init__(self, name: str, memory: int, stack: contextlib.ExitStack) -> None:
        self._model, self._stack = load_model(name), stack
        self._first = stack.enter_context(CachedModel(self._model, blend=True, memory=memory, timeout=60))
        self._cached: dict[Setting, CachedModel] = {}

    def warm(self, tokens: list[int]) -> None:
        self._first.warm(tokens)
        self._first.flush()

    def ask(self, tokens: list[int], setting: Setting | None, reference: list[int] | None) -> Reply:
        if setting and setting not in self._cached:
            options = {"blend_selector": setting[0], "blend_ratio": setting[1], "address": self._first.client.address}
            self._cached[setting] = self._stack.enter_context(
                CachedModel(self._model, blend=True, timeout=60, **options)
            )
        model: Any = self._cached[setting] if setting else self._model
        ids, clock = torch.tensor([tokens]), Clock()
        asked = {
            "max_new_tokens": NEW_TOKENS,
            "do_sample": False,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        asked |= {"skip_save": True} if setting else {}
        output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), streamer=clock, **asked)
        answer, logits = output.sequences[0, len(tokens) :].tolist(), torch.cat(output.logits)
        if reference and answer != reference:
            cache = Buffers.behind(output[CACHE_ARGUMENT])[0].as_cache(len(tokens))
            with torch.no_grad():
                rest = self._model(input_ids=torch.tensor([reference]), **{CACHE_ARGUMENT: cache}).logits[0, :-1]
            logits = torch.cat([logits[:1], rest])
        counts = (model.last.blended_tokens, model.last.recomputed_tokens) if setting else (0, 0)
        return Reply(clock.times[2] - clock.times[0], answer, logits, *counts)


class Vllm:
    """In this process, so that its logits can be read and steered."""

    def __init__(self, name: str, memory: int, stack: contextlib.ExitStack) -> None:
        os.environ |= {
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_LOGGING_STREAM": "ext://sys.stderr",
        }
        try:
            import vllm
        except ImportError:
            raise ValueError("vLLM is not installed here; run the benchmark in its environment") from None
        settings = {"blend": True, "memory": memory, "timeout": 60}
        transfer: Any = {"kv_connector": "KVLoomConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
        room = {"kv_cache_memory_bytes": 1 << 30, "gpu_memory_utilization": 0.2}
        self._llm = vllm.LLM(name, dtype="float32", enforce_eager=True, kv_transfer_config=transfer, **room)
        self._sampling = vllm.SamplingParams
        self._see: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits
        (model,) = self._llm.apply_model(lambda model: model)
        compute = model.compute_logits
        model.compute_logits = lambda *args, **kwargs: self._see(compute(*args, **kwargs))

    def warm(self, tokens: list[int]) -> None:
        self._run(tokens + tokens[-1:] * (-len(tokens) % TAIL_STEP), {"exact": True}, 1)  # as `CachedModel.warm` pads

    def ask(self, tokens: list[int], setting: Setting | None, reference: list[int] | None) -> Reply:
        options = {"blend_selector": setting[0], "blend_ratio": setting[1]} if setting else {"skip_load": True}
        seconds, answer, logits, counts = self._run(tokens, options | {"skip_save": True}, NEW_TOKENS)
        if reference and answer != reference:
            logits = self._run(tokens, options | {"skip_save": True}, len(reference), reference)[2]
        return Reply(seconds, answer, logits, counts["blended_tokens"], counts["recomputed_tokens"])

    def _run(
        self, tokens: list[int], options: dict[str, Any], most: int, forced: list[int] | None = None
    ) -> tuple[float, list[int], torch.Tensor, dict[str, Any]]:
        seen, times = list[torch.Tensor](), list[float]()

        def see(logits: torch.Tensor) -> torch.Tensor:
            times.append(time.perf_counter())
            seen.append(logits.cpu().clone())
            if forced:
                logits[:, forced[len(seen) - 1]] = 1e9
            return logits

        self._llm.reset_prefix_cache()
        params = {"kv_transfer_params": {f"kvloom.{name}": value for name, value in options.items()}}
        sampling = self._sampling(temperature=0, max_tokens=most, extra_args=params)
        self._see, start = see, time.perf_counter()
        (output,) = self._llm.generate([{"prompt_token_ids": tokens}], sampling, use_tqdm=False)
        answer = list(output.outputs[0].token_ids)
        first = len(seen) - len(answer)  # a prefill in several steps has logits after each
        return times[first] - start, answer, torch.cat(seen[first:]), output.kv_transfer_params["kvloom"]


ENGINES: dict[str, Callable[[str, int, contextlib.ExitStack], Engine]] = {"transformers": Transformers, "vllm": Vllm}
