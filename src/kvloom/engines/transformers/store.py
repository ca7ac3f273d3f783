"""Storing a batch's new KV after `generate`: each row's prompt, and its answer for a chat's next turn."""

import torch

from kvloom.core.keys import shorter_tail_end
from kvloom.engines.transformers.batch import Batch, LoadedBatch
from kvloom.engines.transformers.buffers import ROW_BLOCKS, KVBuffers, num_written_columns
from kvloom.engines.transformers.request import GenerateRequest


def may_have_new_chunks(batch: Batch, loaded: LoadedBatch) -> bool:
    """Return False if no row has completed a chunk past those that it loaded."""
    cache = loaded.hit.cache
    if cache.settings.tail:
        return True
    chunk_size = cache.chunk_size
    num_columns = num_written_columns(loaded.kv_cache)
    for pad, row_hit in zip(batch.request.pads, loaded.hit.rows, strict=True):
        if (num_columns - pad) // chunk_size > row_hit.num_tokens // chunk_size:
            return True
    return False


def store_batch(batch: Batch, loaded: LoadedBatch, sequences: torch.Tensor | None) -> int:
    """Store each row's prompt, and the answer that `sequences` adds to it. Return all rows' tokens now cached."""
    cache = loaded.store_cache
    if cache is None:
        return 0
    request = batch.request
    buffers, num_columns = KVBuffers.of_cache(loaded.kv_cache)
    num_cached = 0
    # `generate` repeats each row. Samples have an answer each. Beams are shuffled at every step, so only their
    # prompt is stored, from the first.
    for sequence in range(0, len(batch.prompts) * request.copies_per_row, request.num_beams):
        row = sequence // request.copies_per_row
        row_hit = loaded.hit.rows[row]

        prompts = [batch.prompts[row]]
        if sequences is not None and request.num_beams == 1:
            answered = batch.make_prompt(row, _tokens_with_kv(request, sequences[sequence], num_columns))
            # With tails, the bare prompt has an entry of its own, for when it comes again without this answer.
            prompts = [*prompts, answered] if cache.settings.tail else [answered]

        skip = 0
        if row_hit.blend_plan is None and cache is loaded.hit.cache:
            # Below the hit's last chunk, sliding layers were not even loaded.
            skip = row_hit.num_tokens - row_hit.num_tokens % cache.chunk_size
        approximate_from = row_hit.blend_plan.approximate_from if row_hit.blend_plan else None
        if cache.settings.tail and not cache.settings.blend:  # a blend matches any part of a tail
            shorter_end = shorter_tail_end(len(batch.prompts[row]), cache.chunk_size)
            if shorter_end and shorter_end > skip:
                prompts = [batch.prompts[row].head(shorter_end), *prompts]

        pages = buffers.row(sequence, request.pads[row]).pages()
        num_cached += max(
            cache.store(prompt, pages, ROW_BLOCKS, skip=skip, approximate_from=approximate_from) for prompt in prompts
        )
    return num_cached


def _tokens_with_kv(request: GenerateRequest, sequence: torch.Tensor, num_columns: int) -> list[int]:
    """Return a padded prompt with its answer, as far as it has KV worth storing: up to its first end token."""
    # The last token was only sampled, so it has no KV.
    token_ids: list[int] = sequence[: min(num_columns, len(sequence) - 1, request.max_columns)].tolist()
    for column in range(request.num_columns, len(token_ids)):
        if token_ids[column] in request.eos_token_ids:
            return token_ids[: column + 1]
    return token_ids
