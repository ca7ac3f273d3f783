"""A worker's blends. Each is an asynchronous load to vLLM, and advances by a bounded amount in every step.

Invariant: all ranks run the same forward passes in the same order, as those are collective. So they agree, in each
step, on which blends can begin and which have failed.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Generator, Iterable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional
from vllm.distributed import parallel_state
from vllm.forward_context import set_forward_context

from kvloom.blend import rope
from kvloom.blend.blender import Blender
from kvloom.blend.passes import Pass, additive
from kvloom.blend.plan import NotBlended
from kvloom.client.leased import LeasedSegments
from kvloom.core.prompt import Prompt
from kvloom.engines.vllm.copies import Part
from kvloom.engines.vllm.layout import Layer
from kvloom.engines.vllm.messages import LoadSpec

log = logging.getLogger("kvloom")

OVERLAPPED = 8192  # tokens. A longer load ends before its blend's first pass begins, or that would hold up its step.
_FAILED, _WAITING, _FINE = range(3)


def make_blender(config: Any, model: Any, layers: list[Layer], device: torch.device) -> Blender:
    """All ranks call it together. Raises `NotBlended`."""
    layers = sorted(layers, key=lambda layer: layer.order)
    modules = [config.compilation_config.static_forward_context[layer.name] for layer in layers]
    parallel, text = config.parallel_config, config.model_config.hf_text_config
    unsupported = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "experts under data parallelism": parallel.data_parallel_size > 1 and config.model_config.is_moe,
        "speculative decoding": config.speculative_config,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "LoRA": config.lora_config,
        "quantised KV": config.cache_config.cache_dtype.startswith(("fp8", "nvfp4")),
        "sliding windows or recurrent state": any(layer.window or layer.group for layer in layers),
        "this layout of KV": any(layer.value_dim is None for layer in layers),
        "layers of several shapes": len({(layer.heads, layer.key_dim, layer.value_dim) for layer in layers}) > 1,
        "this kind of attention": not all(map(_is_plain, modules)) or getattr(text, "attn_temperature_tuning", None),
    }
    if found := [what for what, there in unsupported.items() if there]:
        raise NotBlended("engine", f"blending does not support {found[0]}")
    forward, about = functools.partial(_forward, config, model, modules), config.model_config
    try:
        rotations = rope.measure(forward, len(layers), about.max_model_len, min(about.get_vocab_size(), 61), device)
    except NotBlended:
        raise
    except Exception as error:
        raise NotBlended("model", f"the self-test failed with {error!r}") from error
    return Blender(forward, rotations, lambda scores: _reduce(scores, torch.distributed.ReduceOp.SUM))


def _is_plain(module: Any) -> bool:
    if type(module).__name__ != "Attention":
        return False
    extras = (getattr(module.impl, name, None) for name in ("alibi_slopes", "sinks"))
    return not getattr(module.impl, "logits_soft_cap", None) and all(extra is None for extra in extras)


@torch.inference_mode()
def _forward(config: Any, model: Any, modules: list[Any], tokens: torch.Tensor, attention: Pass) -> None:
    """The model's own forward, uncompiled, with each attention layer's replaced for the while."""
    mask = additive(attention.mask(), config.model_config.dtype)

    def attend(layer: int, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **_: Any) -> Any:
        queries = query.reshape(len(tokens), module.num_heads, -1)
        keys, values = attention.update(layer, *(x.reshape(len(tokens), module.num_kv_heads, -1) for x in (key, value)))
        if attention.watching:
            attention.note_queries(queries, keys, module.impl.scale, mask)
        # The queries that share a head count as its batch, so that its keys are not copied for each.
        batch = queries.unflatten(1, (module.num_kv_heads, -1)).permute(2, 1, 0, 3)
        keys, values = (side.transpose(0, 1).expand(len(batch), -1, -1, -1) for side in (keys, values))
        output = functional.scaled_dot_product_attention(batch, keys, values, mask, scale=module.impl.scale)
        return output.permute(2, 1, 0, 3).reshape(len(tokens), -1)

    with contextlib.ExitStack() as stack:
        for layer, module in enumerate(modules):
            module.forward = functools.partial(attend, layer, module)
            stack.callback(delattr, module, "forward")
        stack.enter_context(set_forward_context(None, config, num_tokens=len(tokens), skip_compiled=True))
        model(input_ids=tokens, positions=attention.positions, intermediate_tensors=None, inputs_embeds=None)


def _reduce(values: torch.Tensor, how: Any) -> torch.Tensor:
    if (ranks := parallel_state.get_tp_group()).world_size > 1:
        torch.distributed.all_reduce(values, how, ranks.cpu_group)
    return values


@dataclass(eq=False, slots=True)
class _Blend:
    spec: LoadSpec
    prompt: Prompt
    part: Part
    held: futures.Future[LeasedSegments]
    trusted: Callable[[], bool]
    steps: Generator[int, None, None] | None = None
    next_pass: int | None = 0  # its tokens; None when all are done
    failed: bool = False
    loaded: futures.Future[None] | None = None

    def awaited(self) -> futures.Future[Any] | None:
        """What must end before its passes begin."""
        recipe = self.spec.recipe
        overlaps = recipe and recipe.recomputed_tokens and recipe.end - recipe.start <= OVERLAPPED
        pending: futures.Future[Any] = self.held if overlaps or not self.loaded else self.loaded
        return None if pending.done() else pending

    def standing(self) -> int:
        if self.failed:
            return _FAILED
        if self.steps is None or self.awaited():
            return _WAITING
        return _FINE if self.trusted() else _FAILED


class Blends:
    """Oldest first. `budget` is the tokens that the passes of one step may have."""

    def __init__(self, blender: Blender, budget: int) -> None:
        self._blender, self._budget = blender, budget
        self._running: list[_Blend] = []

    def __bool__(self) -> bool:
        return bool(self._running)

    def start(
        self,
        spec: LoadSpec,
        prompt: Prompt,
        part: Part,
        held: futures.Future[LeasedSegments],
        trusted: Callable[[], bool],
    ) -> None:
        self._running.append(_Blend(spec, prompt, part, held, trusted))

    def abort(self, names: Iterable[str]) -> None:
        for blend in self._running:
            blend.failed |= blend.spec.request_id in names

    def advance(self, patience: float) -> list[tuple[LoadSpec, int]]:
        """One step's work. Returns the blends that have ended, with the position that each reached."""
        for _ in range(2):  # for the pieces, and then for their load
            if all(awaited := [blend.awaited() for blend in self._running]):
                futures.wait(filter(None, awaited), patience / 2, futures.FIRST_COMPLETED)
            for blend in self._running:
                if blend.steps is None and blend.held.done() and not blend.failed:
                    self._begin(blend)
        left, standings = self._budget, self._agree()
        for at, blend in enumerate(self._running):
            while standings[at] == _FINE and blend.next_pass is not None:
                if blend.next_pass > left < self._budget:
                    break
                left -= blend.next_pass
                self._take_pass(blend)
                standings = self._agree()
        ended = [
            (blend, standing == _FINE)
            for blend, standing in zip(self._running, standings, strict=True)
            if standing == _FAILED or blend.next_pass is None
        ]
        for blend, _ in ended:
            self._end(blend)
        return [(blend.spec, blend.spec.end if whole else blend.spec.start) for blend, whole in ended]

    def settle(self) -> None:
        """Fails them all, and stops their writing."""
        for blend in self._running:
            blend.failed = True
            if blend.steps:
                blend.steps.close()

    def close(self) -> None:
        for blend in self._running[:]:
            self._end(blend)
        self._blender.close()

    def _agree(self) -> list[int]:
        return _reduce(
            torch.tensor([blend.standing() for blend in self._running]), torch.distributed.ReduceOp.MIN
        ).tolist()

    def _begin(self, blend: _Blend) -> None:
        """It starts the load, which involves no other rank."""
        recipe, part = blend.spec.recipe, blend.part
        if not recipe or blend.held.exception() or blend.held.result().pieces != recipe.pieces:
            blend.failed = True
            return
        place = blend.held.result(), part.pages, part.place(blend.spec)[1]
        on_start = functools.partial(setattr, blend, "loaded")
        blend.steps = self._blender.steps(recipe, blend.prompt.tokens, *place, self._budget, on_start)
        self._take_pass(blend)

    def _take_pass(self, blend: _Blend) -> None:
        assert blend.steps
        try:
            with torch.inference_mode():
                blend.next_pass = next(blend.steps, None)
        except Exception:  # the engine boundary
            log.exception("a fault in a blend became a recompute")
            blend.next_pass, blend.failed = None, True

    def _end(self, blend: _Blend) -> None:
        self._running.remove(blend)
        if blend.steps:
            blend.steps.close()
        blend.held.add_done_callback(lambda held: None if held.exception() else held.result().close())
