"""A blend from start to end: load and rotate the matched KV, choose tokens, and recompute those with the new ones.

Invariant: when a blend's generator ends, however it does, nothing is still writing to the pages.
"""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future

import numpy as np
import torch

from kvloom.blend.gpu.attention import BlendKernels
from kvloom.blend.loading import LayerLoader
from kvloom.blend.passes import ModelForward, PagedKV, PassRunner, true_positions
from kvloom.blend.plan import BlendPlan
from kvloom.blend.rope import Rotations
from kvloom.blend.select import SELECTORS
from kvloom.client.leased import LeasedSegments
from kvloom.client.pages import Pages
from kvloom.core.threads import ThreadPool

MAX_PASS_TOKENS = 8192
# Under a mask, the most tokens of a pass times the keys that they see. That is 128 tokens in a prompt of 128k.
MAX_MASK_ELEMENTS = 1 << 24


class Blender:
    """Runs the blends of one model. With several ranks, each has a blender, and all take their steps together."""

    def __init__(
        self,
        forward: ModelForward,
        rotations: Rotations,
        kernels: BlendKernels | None,
        sum_over_ranks: Callable[[torch.Tensor], torch.Tensor] = lambda scores: scores,
    ) -> None:
        """Without `kernels`, its passes attend under masks.

        The last argument sums the tokens' scores over the ranks, so that all ranks choose the same tokens.
        """
        self._forward = forward
        self._rotations = rotations
        self._kernels = kernels
        self._sum_over_ranks = sum_over_ranks
        self._loader_thread = ThreadPool("blend", 1)

    def blend_in_steps(
        self,
        plan: BlendPlan,
        tokens: Sequence[int],
        segments: LeasedSegments,
        pages: Pages,
        blocks: Sequence[int],
        max_pass_tokens: int = MAX_PASS_TOKENS,
        on_start: Callable[[Future[None]], object] = lambda all_loaded: None,
    ) -> Generator[int, None, None]:
        """Blend the leased segments into the pages, one forward pass a step.

        Before each pass it yields the number of tokens in that pass, so that the caller can spread the passes over
        the engine's steps. Only the question's pass may have more than the caller's limit.

        The first step yields 0. By then the layers have begun to load, and `on_start` has been given a future that
        is done when the last has been loaded.
        """
        kv = PagedKV(pages, blocks, self._kernels)
        if kv.kernels is None:
            max_pass_tokens = max(min(max_pass_tokens, MAX_MASK_ELEMENTS // plan.end), 1)
        is_new, is_blended = _classify_positions(plan)
        loader = LayerLoader(
            plan,
            segments,
            kv,
            blocks,
            new_positions=true_positions(is_new),
            rotations=self._rotations,
            thread=self._loader_thread,
        )
        with loader:
            on_start(loader.all_loaded)
            yield 0
            runner = PassRunner(
                forward=self._forward,
                token_ids=torch.from_numpy(np.array(tokens, np.int64)).to(pages.device),
                kv=kv,
                end=plan.end,
                wait_for_layer=loader.wait_for_layer,
                max_pass_tokens=max_pass_tokens,
                is_new=is_new,
                is_blended=is_blended,
            )
            chosen = yield from self._choose_tokens(plan, runner)
            must_compute = runner.is_new.index_fill(0, chosen, True)
            yield from runner.recompute(true_positions(must_compute))

    def close(self) -> None:
        """Stop the thread that loads the layers."""
        self._loader_thread.shutdown()

    def _choose_tokens(self, plan: BlendPlan, runner: PassRunner) -> Generator[int, None, torch.Tensor]:
        """Return the positions of the blended tokens to recompute, which are those with the highest scores."""
        scores = torch.zeros(plan.end)
        if plan.needs_scores:
            own_scores = yield from SELECTORS[plan.selector](plan, runner)
            scores = self._sum_over_ranks(own_scores)
        ranking = scores[runner.is_blended].argsort(descending=True, stable=True)
        return true_positions(runner.is_blended)[ranking[: plan.recomputed_tokens]]


def _classify_positions(plan: BlendPlan) -> tuple[torch.Tensor, torch.Tensor]:
    """Return two masks over the positions up to the plan's end: of the new tokens, and of the blended ones."""
    is_new = torch.arange(plan.end) >= plan.start
    is_blended = torch.zeros(plan.end, dtype=torch.bool)
    for segment in plan.segments:
        is_new[segment.start : segment.end] = False
        is_blended[segment.start : segment.end] = not segment.exact
    return is_new, is_blended
