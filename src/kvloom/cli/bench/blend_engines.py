"""transformers and vLLM behind one interface, for `kvloom bench blend`.

Invariant: only `warm` stores KV, so that one answer cannot hit on what another computed.
"""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from kvloom.cli.bench.harness import CALL_TIMEOUT_SECONDS
from kvloom.cli.bench.real_model import TtftStreamer, load_model
from kvloom.core.keys import TAIL_STEP
from kvloom.engines.transformers import CachedModel
from kvloom.engines.transformers.buffers import KVBuffers
from kvloom.engines.transformers.forward_pass import CACHE_ARGUMENT

ANSWER_TOKENS = 16
FORCED_LOGIT = 1e9  # so high that greedy sampling picks its token

BlendSetting = tuple[str, float]  # `blend_selector` and `blend_ratio`


@dataclass(frozen=True, slots=True)
class EngineAnswer:
    """A greedy answer, with what is needed to score it."""

    ttft_seconds: float
    tokens: list[int]
    logits: torch.Tensor  # [position, vocabulary]; along the reference answer, if one was given
    num_blended_tokens: int = 0
    num_recomputed_tokens: int = 0


class BlendEngine(Protocol):
    """An engine with a blending cache."""

    def warm(self, prompt: list[int]) -> None:
        """Compute the prompt's KV, and store it."""

    def answer_cold(self, prompt: list[int]) -> EngineAnswer:
        """Answer after a full prefill."""

    def answer_blended(self, prompt: list[int], setting: BlendSetting, reference: list[int] | None) -> EngineAnswer:
        """Answer after a blend. The logits are teacher-forced along `reference`, so that they can be compared."""


class TransformersBlendEngine:
    """transformers, with a `CachedModel` for each setting. All of them use one daemon."""

    def __init__(self, model_name: str, memory_bytes: int, stack: contextlib.ExitStack) -> None:
        self._model = load_model(model_name)
        self._stack = stack
        self._warming_model = self._open_cached_model(memory=memory_bytes)  # it starts the daemon
        self._models_by_setting: dict[BlendSetting, CachedModel] = {}

    def warm(self, prompt: list[int]) -> None:
        self._warming_model.warm(prompt)
        self._warming_model.flush()

    def answer_cold(self, prompt: list[int]) -> EngineAnswer:
        answer, _ = self._generate(self._model, prompt)
        return answer

    def answer_blended(self, prompt: list[int], setting: BlendSetting, reference: list[int] | None) -> EngineAnswer:
        model = self._model_for(setting)
        answer, kv_cache = self._generate(model, prompt, skip_save=True)
        logits = answer.logits
        if reference and answer.tokens != reference:
            logits = torch.cat([logits[:1], self._logits_after_each(reference, kv_cache, len(prompt))[:-1]])
        return replace(
            answer,
            logits=logits,
            num_blended_tokens=model.last.blended_tokens,
            num_recomputed_tokens=model.last.recomputed_tokens,
        )

    def _model_for(self, setting: BlendSetting) -> CachedModel:
        if setting not in self._models_by_setting:
            selector, ratio = setting
            self._models_by_setting[setting] = self._open_cached_model(
                blend_selector=selector, blend_ratio=ratio, address=self._warming_model.client.address
            )
        return self._models_by_setting[setting]

    def _open_cached_model(self, **settings: Any) -> CachedModel:
        return self._stack.enter_context(CachedModel(self._model, blend=True, timeout=CALL_TIMEOUT_SECONDS, **settings))

    @staticmethod
    def _generate(model: Any, prompt: list[int], **options: Any) -> tuple[EngineAnswer, Any]:
        """Return the answer, and the KV cache that it was generated with."""
        input_ids = torch.tensor([prompt])
        streamer = TtftStreamer()
        output = model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            streamer=streamer,
            max_new_tokens=ANSWER_TOKENS,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
            **options,
        )
        tokens = output.sequences[0, len(prompt) :].tolist()
        return EngineAnswer(streamer.ttft_seconds, tokens, torch.cat(output.logits)), output.get(CACHE_ARGUMENT)

    @torch.no_grad()
    def _logits_after_each(self, tokens: list[int], kv_cache: Any, num_prompt_tokens: int) -> torch.Tensor:
        """Rewind the KV cache to the end of the prompt, and run the model on these tokens."""
        buffers, _ = KVBuffers.of_cache(kv_cache)
        prompt_cache = buffers.as_cache(num_prompt_tokens)
        logits: torch.Tensor = self._model(input_ids=torch.tensor([tokens]), **{CACHE_ARGUMENT: prompt_cache}).logits
        return logits[0]


class VllmBlendEngine:
    """vLLM, with its engine core in this process, so that its logits can be read and overwritten."""

    def __init__(self, model_name: str, memory_bytes: int, stack: contextlib.ExitStack) -> None:
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        os.environ["VLLM_NO_USAGE_STATS"] = "1"
        os.environ["VLLM_LOGGING_STREAM"] = "ext://sys.stderr"
        try:
            import vllm
        except ImportError:
            raise ValueError("vLLM is not installed here; run the benchmark in its environment") from None
        kv_transfer_config: Any = {
            "kv_connector": "KVLoomConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"blend": True, "memory": memory_bytes, "timeout": CALL_TIMEOUT_SECONDS},
        }
        self._llm = vllm.LLM(
            model_name,
            dtype="float32",
            enforce_eager=True,
            kv_transfer_config=kv_transfer_config,
            kv_cache_memory_bytes=1 << 30,
            gpu_memory_utilization=0.2,
        )
        self._make_sampling_params = vllm.SamplingParams

        # Each request sets its own hook.
        self._logits_hook: Callable[[torch.Tensor], torch.Tensor] = lambda logits: logits
        (model,) = self._llm.apply_model(lambda model: model)
        compute_logits = model.compute_logits
        model.compute_logits = lambda *args, **kwargs: self._logits_hook(compute_logits(*args, **kwargs))

    def warm(self, prompt: list[int]) -> None:
        padding = prompt[-1:] * (-len(prompt) % TAIL_STEP)  # as `CachedModel.warm` pads
        self._generate(prompt + padding, {"exact": True}, max_tokens=1)

    def answer_cold(self, prompt: list[int]) -> EngineAnswer:
        return self._generate(prompt, {"skip_load": True, "skip_save": True}, max_tokens=ANSWER_TOKENS)

    def answer_blended(self, prompt: list[int], setting: BlendSetting, reference: list[int] | None) -> EngineAnswer:
        selector, ratio = setting
        options = {"blend_selector": selector, "blend_ratio": ratio, "skip_save": True}
        answer = self._generate(prompt, options, max_tokens=ANSWER_TOKENS)
        if reference and answer.tokens != reference:
            forced = self._generate(prompt, options, max_tokens=len(reference), forced_tokens=reference)
            return replace(answer, logits=forced.logits)
        return answer

    def _generate(
        self, prompt: list[int], options: dict[str, Any], *, max_tokens: int, forced_tokens: list[int] | None = None
    ) -> EngineAnswer:
        """Run one request with these of kvloom's request options. The logits are recorded before any is forced."""
        step_logits: list[torch.Tensor] = []
        step_times: list[float] = []

        def record_logits(logits: torch.Tensor) -> torch.Tensor:
            step_times.append(time.perf_counter())
            step_logits.append(logits.cpu().clone())
            if forced_tokens:
                logits[:, forced_tokens[len(step_logits) - 1]] = FORCED_LOGIT
            return logits

        self._llm.reset_prefix_cache()
        kv_transfer_params = {f"kvloom.{name}": value for name, value in options.items()}
        sampling_params = self._make_sampling_params(
            temperature=0, max_tokens=max_tokens, extra_args={"kv_transfer_params": kv_transfer_params}
        )
        self._logits_hook = record_logits
        started = time.perf_counter()
        (output,) = self._llm.generate([{"prompt_token_ids": prompt}], sampling_params, use_tqdm=False)

        tokens = list(output.outputs[0].token_ids)
        first_token_step = len(step_logits) - len(tokens)  # a chunked prefill computes logits after each of its steps
        reuse = output.kv_transfer_params["kvloom"]
        return EngineAnswer(
            ttft_seconds=step_times[first_token_step] - started,
            tokens=tokens,
            logits=torch.cat(step_logits[first_token_step:]),
            num_blended_tokens=reuse["blended_tokens"],
            num_recomputed_tokens=reuse["recomputed_tokens"],
        )


ENGINES: dict[str, Callable[[str, int, contextlib.ExitStack], BlendEngine]] = {
    "transformers": TransformersBlendEngine,
    "vllm": VllmBlendEngine,
}
