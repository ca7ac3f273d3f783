"""A worker's part of blending. To vLLM, a blend is an asynchronous load. It advances by a bounded amount in each step.

Invariant: all ranks run the same forward passes in the same order, as those are collective. So they agree, in each
step, on which blends can go on and which have failed.
"""

import enum
import functools
import logging
from collections.abc import Collection, Generator
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context

from kvloom.blend import rope
from kvloom.blend.blender import Blender
from kvloom.blend.gpu.attention import open_kernels
from kvloom.blend.passes import BlendPass, additive_mask
from kvloom.blend.plan import BlendPlan, NotBlended
from kvloom.client.copy import streams
from kvloom.client.leased import LeasedSegments
from kvloom.core.threads import ThreadPool
from kvloom.engines.vllm import patches
from kvloom.engines.vllm.copies import CopyTask, FinishedLoad, RankPages
from kvloom.engines.vllm.messages import LoadSpec
from kvloom.engines.vllm.startup.layout import LayerLayout

log = logging.getLogger("kvloom")

CPU_TOKENS_PER_STEP = 512
MAX_OVERLAPPED_TOKENS = 8192  # a longer load must end before its blend's first pass, or that would delay its step
SELF_TEST_VOCAB_SIZE = 61  # the self-test of RoPE uses token ids below this


def make_blender(config: VllmConfig, model: Any, layers: list[LayerLayout], device: torch.device) -> Blender:
    """Test the model and return its blender, or raise `NotBlended`. All ranks must call this together."""
    layers = sorted(layers, key=lambda layer: layer.sort_key)
    attention_modules = [config.compilation_config.static_forward_context[layer.name] for layer in layers]
    _check_support(config, layers, attention_modules)
    forward = functools.partial(_forward, config, model, attention_modules)
    try:
        vocab_size = min(config.model_config.get_vocab_size(), SELF_TEST_VOCAB_SIZE)
        rotations = rope.measure_rotations(forward, len(layers), config.model_config.max_model_len, vocab_size, device)
    except NotBlended:
        raise
    except Exception as error:
        raise NotBlended("model", f"the self-test failed with {error!r}") from error
    kernels = open_kernels(device, config.model_config.dtype, layers[0].key_dim, layers[0].value_dim or 0)
    # Passes under a mask are smaller, so the ranks would not take the same ones if only some had the kernels.
    if not _all_reduce(torch.tensor([int(kernels is not None)]), torch.distributed.ReduceOp.MIN):
        kernels = None
    return Blender(forward, rotations, kernels, lambda scores: _all_reduce(scores, torch.distributed.ReduceOp.SUM))


def tokens_per_step(config: VllmConfig, blend_step: int | None, device: torch.device) -> int:
    """Return the most tokens that blends compute in one step. `blend_step` is the setting."""
    max_batch_tokens: int = config.scheduler_config.max_num_batched_tokens
    if blend_step is None:
        # vLLM has left memory for a compiled pass over a full batch. An uncompiled pass takes more for each token.
        blend_step = max(max_batch_tokens // 2, 1) if streams.has_streams(device) else CPU_TOKENS_PER_STEP
    return min(blend_step, max_batch_tokens)


def _check_support(config: VllmConfig, layers: list[LayerLayout], attention_modules: list[Any]) -> None:
    parallel = config.parallel_config
    tunes_temperature = getattr(config.model_config.hf_text_config, "attn_temperature_tuning", None)
    unsupported_features = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "experts under data parallelism": parallel.data_parallel_size > 1 and config.model_config.is_moe,
        "speculative decoding": config.speculative_config,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "LoRA": config.lora_config,
        "quantised KV": config.cache_config.cache_dtype.startswith(("fp8", "nvfp4")),
        "sliding windows or recurrent state": any(layer.window or layer.group_id for layer in layers),
        "this layout of KV": any(layer.value_dim is None for layer in layers),
        "layers of several shapes": len({(layer.heads, layer.key_dim, layer.value_dim) for layer in layers}) > 1,
        "this kind of attention": not all(map(_is_plain_attention, attention_modules)) or tunes_temperature,
    }
    for feature, is_used in unsupported_features.items():
        if is_used:
            raise NotBlended("engine", f"blending does not support {feature}")


def _is_plain_attention(module: Any) -> bool:
    if type(module).__name__ != "Attention" or getattr(module.impl, "logits_soft_cap", None):
        return False
    return getattr(module.impl, "alibi_slopes", None) is None and getattr(module.impl, "sinks", None) is None


@torch.inference_mode()
def _forward(
    config: VllmConfig, model: Any, attention_modules: list[Any], token_ids: torch.Tensor, blend_pass: BlendPass
) -> None:
    """Run the model's own forward, uncompiled, with attention that reads and writes the pass's KV."""
    num_tokens = len(token_ids)
    mask = None if blend_pass.reads_in_place else additive_mask(blend_pass.mask(), config.model_config.dtype)

    def attend(layer: int, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **_: Any) -> Any:
        queries = query.reshape(num_tokens, module.num_heads, -1)
        new_keys = key.reshape(num_tokens, module.num_kv_heads, -1)
        new_values = value.reshape(num_tokens, module.num_kv_heads, -1)
        if mask is None:
            return blend_pass.attend(layer, queries, (new_keys, new_values), module.impl.scale).flatten(1)
        keys, values = blend_pass.update(layer, new_keys, new_values)
        if blend_pass.watches_attention:
            blend_pass.compute_attention_weights(queries, keys, module.impl.scale, mask)
        # The query heads that share a KV head count as its batch, so that its keys are not copied for each.
        batch = queries.unflatten(1, (module.num_kv_heads, -1)).permute(2, 1, 0, 3)
        keys = keys.transpose(0, 1).expand(len(batch), -1, -1, -1)
        values = values.transpose(0, 1).expand(len(batch), -1, -1, -1)
        output = functional.scaled_dot_product_attention(batch, keys, values, mask, scale=module.impl.scale)
        return output.permute(2, 1, 0, 3).reshape(num_tokens, -1)

    with (
        patches.replace_forward(attention_modules, attend),
        set_forward_context(None, config, num_tokens=num_tokens, skip_compiled=True),
    ):
        model(input_ids=token_ids, positions=blend_pass.positions, intermediate_tensors=None, inputs_embeds=None)


def _all_reduce(values: torch.Tensor, operation: Any) -> torch.Tensor:
    tp_group = parallel_state.get_tp_group()
    if tp_group.world_size > 1:
        torch.distributed.all_reduce(values, operation, tp_group.cpu_group)
    return values


class _BlendStatus(enum.IntEnum):
    """The ranks take the lowest of their statuses."""

    FAILED = 0
    WAITING = 1
    READY = 2


@dataclass(eq=False, slots=True)
class _RunningBlend:
    task: CopyTask[LoadSpec]
    plan: BlendPlan
    target: RankPages
    leased: futures.Future[LeasedSegments]
    loaded: futures.Future[None] | None = None  # done when the last layer of the segments is in the pages
    passes: Generator[int, None, None] | None = None  # once it has begun
    next_pass_tokens: int | None = 0  # None when all passes are done
    has_failed: bool = False

    def blocking_future(self) -> futures.Future[Any] | None:
        """Return what must end before its passes can run, if anything."""
        overlaps_load = self.plan.recomputed_tokens and self.plan.end - self.plan.start <= MAX_OVERLAPPED_TOKENS
        future: futures.Future[Any] = self.leased if overlaps_load or self.loaded is None else self.loaded
        return None if future.done() else future

    def status(self) -> _BlendStatus:
        """Return its status on this rank."""
        if self.has_failed:
            return _BlendStatus.FAILED
        if self.passes is None or self.blocking_future():
            return _BlendStatus.WAITING
        return _BlendStatus.READY if self.task.is_valid() else _BlendStatus.FAILED


class BlendRunner:
    """A worker's running blends, oldest first. The passes of one step have about `tokens_per_step` tokens in all."""

    def __init__(self, blender: Blender, tokens_per_step: int) -> None:
        self._blender = blender
        self._tokens_per_step = tokens_per_step
        self._blends: list[_RunningBlend] = []

    @property
    def is_busy(self) -> bool:
        """Whether any blend is running."""
        return bool(self._blends)

    def start(self, task: CopyTask[LoadSpec], plan: BlendPlan, loaders: ThreadPool) -> None:
        """Add a blend, and start to lease its segments on a thread."""
        (target,) = task.rank_pages
        leased = loaders.submit(target.cache.hold_pieces, task.prompt, plan.segments, target.pages)
        self._blends.append(_RunningBlend(task, plan, target, leased))

    def advance(self, max_wait_seconds: float) -> list[FinishedLoad]:
        """Do one step's work, and return the blends that have ended."""
        for _ in range(2):  # once for the leases, and once for the loads that follow them
            self._wait_if_all_are_blocked(max_wait_seconds / 2)
            for blend in self._blends:
                if blend.passes is None and blend.leased.done() and not blend.has_failed:
                    self._begin(blend)

        tokens_left = self._tokens_per_step
        statuses = self._agree_on_statuses()
        for index, blend in enumerate(self._blends):
            while statuses[index] == _BlendStatus.READY and blend.next_pass_tokens is not None:
                is_first_pass = tokens_left == self._tokens_per_step  # which runs however large it is
                if blend.next_pass_tokens > tokens_left and not is_first_pass:
                    break
                tokens_left -= blend.next_pass_tokens
                self._run_next_pass(blend)
                statuses = self._agree_on_statuses()

        finished = []
        for blend, status in zip(list(self._blends), statuses, strict=True):
            if status == _BlendStatus.FAILED or blend.next_pass_tokens is None:
                self._remove(blend)
                spec = blend.task.spec
                finished.append(FinishedLoad(spec, spec.end if status == _BlendStatus.READY else spec.start))
        return finished

    def abort(self, request_ids: Collection[str]) -> None:
        """Fail the blends of these requests."""
        for blend in self._blends:
            if blend.task.spec.request_id in request_ids:
                blend.has_failed = True

    def fail_all(self) -> None:
        """Fail every blend, and stop its writing to the pages."""
        for blend in self._blends:
            blend.has_failed = True
            if blend.passes:
                blend.passes.close()

    def close(self) -> None:
        """End every blend, and stop the blender's threads."""
        for blend in list(self._blends):
            self._remove(blend)
        self._blender.close()

    def _wait_if_all_are_blocked(self, seconds: float) -> None:
        blocking = [future for blend in self._blends if (future := blend.blocking_future())]
        if len(blocking) == len(self._blends):
            futures.wait(blocking, seconds, futures.FIRST_COMPLETED)

    def _agree_on_statuses(self) -> list[int]:
        statuses = torch.tensor([int(blend.status()) for blend in self._blends])
        return _all_reduce(statuses, torch.distributed.ReduceOp.MIN).tolist()

    def _begin(self, blend: _RunningBlend) -> None:
        """Start to load a blend's segments into its pages. That involves no other rank."""
        if blend.leased.exception() or blend.leased.result().pieces != blend.plan.segments:
            blend.has_failed = True
            return

        def on_load_started(loaded: futures.Future[None]) -> None:
            blend.loaded = loaded

        block_table: Any = blend.target.place(blend.task.spec).block_table
        blend.passes = self._blender.blend_in_steps(
            blend.plan,
            blend.task.prompt.tokens,
            blend.leased.result(),
            blend.target.pages,
            block_table,
            self._tokens_per_step,
            on_load_started,
        )
        self._run_next_pass(blend)

    def _run_next_pass(self, blend: _RunningBlend) -> None:
        assert blend.passes
        try:
            with torch.inference_mode():
                blend.next_pass_tokens = next(blend.passes, None)
        except Exception:  # the engine boundary
            log.exception("a fault in a blend became a recompute")
            blend.next_pass_tokens = None
            blend.has_failed = True

    def _remove(self, blend: _RunningBlend) -> None:
        self._blends.remove(blend)
        if blend.passes:
            blend.passes.close()
        blend.leased.add_done_callback(_end_leases)


def _end_leases(leased: futures.Future[LeasedSegments]) -> None:
    if not leased.exception():
        leased.result().close()
