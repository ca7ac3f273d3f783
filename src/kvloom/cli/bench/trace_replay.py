"""`kvloom bench trace`: the tokens computed and the TTFT of an OpenAI-compatible endpoint, on the requests of a trace.

Each entry of the trace becomes random words that follow from its key, so two prompts share just what they share in
the trace. All prompts are shortened by one factor, so they keep their proportions.
"""

import asyncio
import hashlib
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from rich.table import Table

from kvloom.cli.bench.endpoint import WORDS, Completion, EndpointClient, count_cached_tokens, run_with_client
from kvloom.cli.output import ReportProgress, Results
from kvloom.cli.simulate.trace import Trace, TraceRequest

_WORD_BY_BYTE = [f" {WORDS[byte % len(WORDS)]}" for byte in range(256)]


@dataclass(frozen=True, slots=True)
class ReplayOptions:
    """Which of a trace's requests to send, and how."""

    max_prompt_tokens: int
    num_requests: int | None = None  # the first so many; None is all
    output_tokens: int = 1
    concurrency: int = 1
    speedup: float | None = None  # of the trace's clock; None sends each request as soon as it may
    seed: int = 0


class ShortenedPrompts:
    """Writes the text of each request, at the scale at which the longest has `max_tokens`. None is made longer."""

    def __init__(self, requests: Sequence[TraceRequest], max_tokens: int, seed: int) -> None:
        self._longest = max(1, *(request.num_tokens for request in requests))
        self._max_tokens = min(max_tokens, self._longest)
        self._requests = requests
        self._seed = seed

    @property
    def scale(self) -> float:
        """A prompt's length, as a share of its length in the trace."""
        return self._max_tokens / self._longest

    def text(self, index: int) -> str:
        """Return a request's prompt. What follows its last whole entry is shared with no other."""
        request = self._requests[index]
        parts = []
        position = 0
        for key, num_tokens in zip(request.keys, request.entry_tokens, strict=True):
            parts.append(self._words(key, position, position + num_tokens))
            position += num_tokens
        parts.append(self._words(b"end of %d" % index, position, request.num_tokens))
        return "".join(parts) or _WORD_BY_BYTE[0]  # an endpoint refuses an empty prompt

    def _words(self, name: bytes, start: int, end: int) -> str:
        """Return the words for these positions of the trace. The positions are rounded, so errors do not add up."""
        num_words = end * self._max_tokens // self._longest - start * self._max_tokens // self._longest
        random_bytes = hashlib.shake_128(b"%d %b" % (self._seed, name)).digest(num_words)
        return "".join(_WORD_BY_BYTE[byte] for byte in random_bytes)


def measure(url: str, model: str | None, trace: Trace, options: ReplayOptions, progress: ReportProgress) -> Results:
    """Send the trace's requests in their order, and summarise the replies."""
    requests = trace.requests[: options.num_requests]
    if options.speedup and requests[0].time is None:
        raise ValueError("--speedup needs a trace in which every request has a timestamp")
    prompts = ShortenedPrompts(requests, options.max_prompt_tokens, options.seed)
    sent = Trace(trace.format, [replace(request, answer_entries={}) for request in requests])  # the engine answers anew
    in_whole_entries = sum(sum(request.entry_tokens) for request in requests)
    best_hit_rate = (in_whole_entries - sent.working_set_tokens) / max(sent.num_tokens, 1)

    async def replay(client: EndpointClient) -> Results:
        started = time.perf_counter()
        completions = await _send_in_order(client, requests, prompts, options, progress)
        summary = _summarise(completions, time.perf_counter() - started)
        return {"model": client.model, "scale": prompts.scale, **summary, "best_hit_rate": best_hit_rate}

    results = run_with_client(url, model, options.output_tokens, options.concurrency, replay)
    return results | {"order_note": trace.order_note}


def make_table(results: Results) -> Table:
    """Return the table of `kvloom bench trace`."""
    title = f"{results['requests']:,} requests, at {results['scale']:.1%} of their length"
    table = Table("", "", title=title, show_header=False, min_width=len(title))
    table.columns[1].justify = "right"
    is_reported = results["hit_rate"] is not None
    advice = None if is_reported else "vLLM reports its hits only with --enable-prompt-tokens-details."
    table.caption = " ".join(filter(None, (results["order_note"], advice)))
    table.add_row("Prompt tokens", f"{results['prompt_tokens']:,}" if results["prompt_tokens"] else "not reported")
    table.add_row("Tokens computed", f"{results['computed_tokens']:,}" if is_reported else "not reported")
    table.add_row("Hit rate", f"{results['hit_rate']:.1%}" if is_reported else "not reported")
    table.add_row("Hit rate with no eviction", f"{results['best_hit_rate']:.1%}")
    table.add_row("Mean TTFT", f"{results['first_token_mean_ms']:,.0f} ms")
    table.add_row("Median TTFT", f"{results['first_token_ms']:,.0f} ms")
    table.add_row("p99 TTFT", f"{results['first_token_p99_ms']:,.0f} ms")
    return table


async def _send_in_order(
    client: EndpointClient,
    requests: Sequence[TraceRequest],
    prompts: ShortenedPrompts,
    options: ReplayOptions,
    progress: ReportProgress,
) -> list[Completion]:
    """Send `concurrency` requests at a time. Each waits for the one before it in its session."""
    completions: list[Completion] = []
    unsent = enumerate(requests)
    session_locks: dict[str | int, asyncio.Lock] = defaultdict(asyncio.Lock)  # which serve their waiters in order
    started = time.perf_counter()

    async def send_until_done() -> None:
        for index, request in unsent:
            async with session_locks[index if request.session is None else request.session]:
                if options.speedup:
                    await asyncio.sleep(started + (request.time or 0) / options.speedup - time.perf_counter())
                completions.append(await client.complete(prompts.text(index)))
            progress(f"request {len(completions):,} of {len(requests):,}")

    await asyncio.gather(*(send_until_done() for _ in range(options.concurrency)))
    return completions


def _summarise(completions: list[Completion], seconds: float) -> Results:
    ttft_ms = sorted(1e3 * completion.ttft_seconds for completion in completions)
    num_prompt_tokens = sum(completion.usage.get("prompt_tokens", 0) for completion in completions)
    num_cached_tokens = count_cached_tokens(completions)
    return {
        "requests": len(completions),
        "seconds": seconds,
        "prompt_tokens": num_prompt_tokens,
        "computed_tokens": None if num_cached_tokens is None else num_prompt_tokens - num_cached_tokens,
        "hit_rate": None if num_cached_tokens is None else num_cached_tokens / max(num_prompt_tokens, 1),
        "first_token_mean_ms": statistics.mean(ttft_ms),
        "first_token_ms": statistics.median(ttft_ms),
        "first_token_p99_ms": ttft_ms[len(ttft_ms) * 99 // 100],
    }
