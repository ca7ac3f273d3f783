"""The selectors, which say which blended tokens are worth recomputing.

A selector gives every position a score, and the blender recomputes the highest. It is a generator, which yields before
each of its forward passes as `PassRunner` does.
"""

from collections.abc import Callable, Generator

import torch

from kvloom.blend.gpu.attention import Attended, LayerKeys
from kvloom.blend.passes import ModelForward, PagedKV, PassRunner, RecomputePass, true_positions
from kvloom.blend.plan import MAX_QUESTION_TOKENS, BlendPlan

Scoring = Generator[int, None, torch.Tensor]  # returns the scores by position, on the CPU
Selector = Callable[[BlendPlan, PassRunner], Scoring]

OFFSET_DAMPING = 4  # the question's score for a token is divided by this plus the token's offset in its span


class QuestionPass(RecomputePass):
    """Adds to each position's score the squares of the attention that the question pays it, in all heads and layers.

    The question is the pass's tokens from `end` on. Squares put a token that one head reads closely above one that
    all heads glance at.
    """

    watches_attention = True

    def __init__(
        self,
        scores: torch.Tensor,
        positions: torch.Tensor,
        kv: PagedKV,
        end: int,
        wait_for_layer: Callable[[int], object],
        *,
        has_kv: torch.Tensor | None = None,
    ) -> None:
        super().__init__(positions, kv, end, wait_for_layer, has_kv=has_kv)
        self._scores = scores
        self.watched_tokens = slice(self._num_written, None)
        # The kernel keeps a sum for each KV head, because atomic adds would make the choice of tokens vary by run.
        self._sums_by_head: torch.Tensor | None = None

    def run(self, forward: ModelForward, tokens: torch.Tensor) -> None:
        """Run the model on the pass's tokens, and add to the scores."""
        super().run(forward, tokens)
        if self._sums_by_head is not None:
            self._scores[self._paged_keys.positions] += self._sums_by_head.sum(0)

    def on_attention_weights(self, weights: torch.Tensor) -> None:
        """Add the squares of these attention weights to the scores."""
        paged = slice(self._num_paged_keys)
        self._scores[paged] += weights[:, :, paged].float().square().sum((0, 1))

    def _after_attend(self, attended: Attended, paged: LayerKeys) -> None:
        assert self._kv.kernels
        if self._sums_by_head is None:
            self._sums_by_head = self._scores.new_zeros(self._kv.pages.num_heads, len(paged.key_list.rows))
        self._kv.kernels.add_squared_weights(self._sums_by_head, attended, paged, first_token=self._num_written)


class _DeviationPass(RecomputePass):
    """Computes its tokens up to the check layer, and scores each by how far its key there is from the reused one."""

    def __init__(self, scores: torch.Tensor, positions: torch.Tensor, runner: PassRunner, check_layer: int) -> None:
        super().__init__(positions, runner.kv, runner.end, runner.wait_for_layer, last_layer=check_layer)
        self._scores = scores

    def _before_write(self, layer: int, keys: torch.Tensor) -> None:
        if layer == self._last_layer:
            paged_keys = self._kv.keys_and_values(layer)[0]
            deviation = keys.float() - paged_keys[self._written].float()
            self._scores[self.positions] = deviation.square().sum((1, 2))


def score_by_question_attention(plan: BlendPlan, runner: PassRunner) -> Scoring:
    """Score tokens by the attention that the prompt's last tokens pay them.

    The question sees the new text that leads up to the first blended span, but not the new text between spans.
    """
    device = runner.kv.device
    question = torch.tensor(plan.question)
    lead_in = true_positions(runner.is_new[: plan.approximate_from])
    has_kv = (~runner.is_new).index_fill(0, lead_in, True).to(device)
    if len(lead_in) <= min(MAX_QUESTION_TOKENS, runner.max_pass_tokens - len(question)):
        positions = torch.cat([lead_in, question])
    else:  # the lead-in is too long to share the question's pass
        yield from runner.recompute(lead_in)
        runner.is_new[lead_in] = False
        positions = question

    scores = torch.zeros(plan.end, device=device)
    yield from runner.run(
        QuestionPass(scores, positions, runner.kv, plan.reused_end, runner.wait_for_layer, has_kv=has_kv)
    )
    # A span's first tokens were computed with the least of the right context, so they count for more.
    offsets, _ = _span_offsets_and_lengths(plan)
    return scores.cpu() / (offsets + OFFSET_DAMPING)


def score_by_kv_deviation(plan: BlendPlan, runner: PassRunner) -> Scoring:
    """Score tokens by their keys' deviation in the check layer. The highest are CacheBlend's HKVD tokens."""
    scores = torch.zeros(plan.end, device=runner.kv.device)
    for positions in runner.split_into_passes(true_positions(runner.is_new | runner.is_blended)):
        yield from runner.run(_DeviationPass(scores, positions, runner, plan.check_layer))
    return scores.cpu()


def score_by_offset_in_span(plan: BlendPlan, runner: PassRunner) -> Scoring:
    """Score tokens so that the same share is chosen from the start of each span."""
    yield from ()  # it takes no forward pass, but a selector is a generator
    offsets, lengths = _span_offsets_and_lengths(plan)
    return -offsets / lengths


def _span_offsets_and_lengths(plan: BlendPlan) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each position's offset in its blended span, and that span's length. Outside spans, they are 0 and 1."""
    offsets = torch.zeros(plan.end)
    lengths = torch.ones(plan.end)
    for span in plan.blended_spans:
        length = span.end - span.start
        offsets[span.start : span.end] = torch.arange(length)
        lengths[span.start : span.end] = length
    return offsets, lengths


# By the value of the setting `blend_selector`. A new one also needs its name in `BLEND_SELECTORS` in
# config/settings.py, and its cost in plan.py.
SELECTORS: dict[str, Selector] = {
    "question": score_by_question_attention,
    "deviation": score_by_kv_deviation,
    "first": score_by_offset_in_span,
}
