"""`kvloom bench --url`: the TTFT, throughput and hit rate of any OpenAI-compatible completions endpoint.

The prompts are random words from a seed, so they need no tokenizer and no data set.
"""

import asyncio
import functools
import os
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import aiohttp
import msgspec

from kvloom.cli.output import ReportProgress, Results
from kvloom.core.parsing import parse_choice

# Each is common enough to be one token, with the space before it.
WORDS = ("time", "year", "people", "way", "day", "man", "thing", "woman", "life", "child", "world", "school", "state")
WORKLOAD_KINDS = ("documents", "chat", "unique")
QUESTION_TOKENS = 4
READ_TIMEOUT_SECONDS = 600
MAX_QUOTED_CHARACTERS = 300  # of an error's body


@dataclass(frozen=True, slots=True)
class EndpointWorkload:
    """The requests to send. In each round, every session sends its context with a new question.

    The context stays the same ("documents"), grows by each question and answer ("chat"), or is new ("unique").
    """

    kind: str
    tokens: int  # of a session's first prompt
    sessions: int
    rounds: int
    output_tokens: int
    concurrency: int
    seed: int
    reset_prefix_cache: bool  # vLLM's own, before each round, so that every hit comes from the connector


class Completion(NamedTuple):
    """The endpoint's reply to one request."""

    ttft_seconds: float
    text: str
    usage: dict[str, Any]


class _Model(msgspec.Struct):
    id: str


class _ModelList(msgspec.Struct):
    data: list[_Model]


class _Round(NamedTuple):
    completions: list[Completion]
    seconds: float


class EndpointClient:
    """Makes the benchmark's HTTP requests."""

    def __init__(self, session: aiohttp.ClientSession, base_url: str, max_tokens: int, concurrency: int) -> None:
        self.model = ""
        self._session = session
        self._base_url = base_url
        self._max_tokens = max_tokens
        self._in_flight = asyncio.Semaphore(concurrency)

    async def start(self, model: str | None) -> None:
        """Choose the model, by default the first that is listed, and get the engine's slow first request done."""
        if model is None:
            async with self._session.get(f"{self._base_url}/v1/models") as response:
                await _check_status(response)
                models = msgspec.json.decode(await response.read(), type=_ModelList).data
            if not models:
                raise ValueError("the endpoint lists no model; give its name with --model")
            model = models[0].id
        self.model = model
        await self.complete(" ".join(WORDS[:QUESTION_TOKENS]))

    async def reset_prefix_cache(self) -> None:
        """Have vLLM empty its own prefix cache."""
        async with self._session.post(f"{self._base_url}/reset_prefix_cache") as response:
            await _check_status(response)

    async def complete(self, prompt: str) -> Completion:
        """Stream a greedy completion. Its TTFT does not include the wait for its turn."""
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": self._max_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        async with self._in_flight:
            started = time.perf_counter()
            async with self._session.post(f"{self._base_url}/v1/completions", json=body) as response:
                await _check_status(response)
                return await _read_completion(response, started)


def run_with_client(
    url: str, model: str | None, max_tokens: int, concurrency: int, run: Callable[[EndpointClient], Awaitable[Results]]
) -> Results:
    """Run a benchmark with a client that is ready. Any fault of the endpoint is a ValueError."""
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"--url must start with http:// or https://, not be {url!r}")
    base_url = url.rstrip("/").removesuffix("/v1")

    async def connect_and_run() -> Results:
        async with _open_session() as session:
            client = EndpointClient(session, base_url, max_tokens, concurrency)
            await client.start(model)
            return await run(client)

    try:
        return asyncio.run(connect_and_run())
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        raise ValueError(f"the endpoint at {base_url} failed: {str(error) or 'it fell silent'}") from None


def count_cached_tokens(completions: list[Completion]) -> int | None:
    """Return the prompt tokens that hit, or None if no reply says. vLLM needs --enable-prompt-tokens-details."""
    details = list(filter(None, (completion.usage.get("prompt_tokens_details") for completion in completions)))
    return sum(detail.get("cached_tokens") or 0 for detail in details) if details else None


def measure(url: str, model: str | None, workload: EndpointWorkload, progress: ReportProgress) -> Results:
    """Send the workload, and summarise its first round apart from the later ones."""
    send = functools.partial(_send_rounds, workload, progress)
    return run_with_client(url, model, workload.output_tokens, workload.concurrency, send)


async def _send_rounds(workload: EndpointWorkload, progress: ReportProgress, client: EndpointClient) -> Results:
    kind = parse_choice(workload.kind, *WORKLOAD_KINDS)
    rng = random.Random(workload.seed)

    def random_text(num_tokens: int) -> str:
        return "".join(f" {word}" for word in rng.choices(WORDS, k=num_tokens))

    def new_contexts() -> list[str]:
        return [random_text(workload.tokens - QUESTION_TOKENS) for _ in range(workload.sessions)]

    rounds = []
    contexts = new_contexts()
    for index in range(workload.rounds):
        progress(f"round {index + 1} of {workload.rounds}")
        if workload.reset_prefix_cache:
            await client.reset_prefix_cache()
        prompts = [context + random_text(QUESTION_TOKENS) for context in contexts]
        started = time.perf_counter()
        completions = await asyncio.gather(*map(client.complete, prompts))
        rounds.append(_Round(completions, time.perf_counter() - started))
        if kind == "chat":
            contexts = [prompt + completion.text for prompt, completion in zip(prompts, completions, strict=True)]
        elif kind == "unique":
            contexts = new_contexts()

    results: Results = {"model": client.model, "first_round": _summarise(rounds[:1])}
    if len(rounds) > 1:
        results["later_rounds"] = _summarise(rounds[1:])
    return results


def _open_session() -> aiohttp.ClientSession:
    api_key = os.environ.get("OPENAI_API_KEY")
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # a wait for a connection would count as TTFT
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        timeout=aiohttp.ClientTimeout(sock_read=READ_TIMEOUT_SECONDS),
    )


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        body = await response.text()
        raise ValueError(f"{response.url.path} answered {response.status}: {body[:MAX_QUOTED_CHARACTERS]}")


async def _read_completion(response: aiohttp.ClientResponse, started: float) -> Completion:
    """Read the server-sent events of a request that was sent at the time `started`."""
    first_token_time = None
    text = ""
    usage: dict[str, Any] = {}
    async for line in response.content:
        if not line.startswith(b"data:"):
            continue
        payload = line.removeprefix(b"data:").strip()
        if payload == b"[DONE]":
            continue
        event = msgspec.json.decode(payload, type=dict)
        if "error" in event:
            raise ValueError(f"the endpoint failed a request: {event['error']}")
        for choice in event.get("choices") or ():
            if first_token_time is None:
                first_token_time = time.perf_counter()
            text += choice.get("text") or ""
        usage = event.get("usage") or usage
    if first_token_time is None:
        raise ValueError("the endpoint's reply had no token")
    return Completion(first_token_time - started, text, usage)


def _summarise(rounds: list[_Round]) -> dict[str, float | None]:
    completions = [completion for round_ in rounds for completion in round_.completions]
    seconds = sum(round_.seconds for round_ in rounds)
    ttft_ms = sorted(1e3 * completion.ttft_seconds for completion in completions)
    usages = [completion.usage for completion in completions]
    num_prompt_tokens = sum(usage.get("prompt_tokens", 0) for usage in usages)
    num_output_tokens = sum(usage.get("completion_tokens", 0) for usage in usages)
    num_cached_tokens = count_cached_tokens(completions)
    return {
        "requests": len(completions),
        "first_token_ms": statistics.median(ttft_ms),
        "first_token_p99_ms": ttft_ms[len(ttft_ms) * 99 // 100],
        "prompt_tokens_per_s": num_prompt_tokens / seconds,
        "output_tokens_per_s": num_output_tokens / seconds,
        "hit_rate": None if num_cached_tokens is None else num_cached_tokens / num_prompt_tokens,
    }
