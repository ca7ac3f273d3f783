"""Time to first token, throughput and hit rate of any OpenAI-compatible completions endpoint.

Prompts are random words from a seed, so they need no tokenizer and no data set.
"""

import asyncio
import os
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

from kvloom.core.parsing import parse_choice

# Common enough to be one token each, with the space before them.
WORDS = ("time", "year", "people", "way", "day", "man", "thing", "woman", "life", "child", "world", "school", "state")
WORKLOADS = ("documents", "chat", "unique")
QUESTION_TOKENS = 4
SILENCE_SECONDS = 600


@dataclass(frozen=True, slots=True)
class Workload:
    kind: str
    tokens: int  # of a first prompt
    sessions: int
    rounds: int
    output_tokens: int
    concurrency: int
    seed: int
    reset_prefix_cache: bool  # between rounds, so that hits come from below the engine


@dataclass(frozen=True, slots=True)
class _Reply:
    first_token_seconds: float
    text: str
    usage: dict[str, Any]


def measure(url: str, model: str | None, workload: Workload, say: Callable[[str], object]) -> dict[str, Any]:
    if not url.startswith(("http://", "https://")):
        raise ValueError(f"--url must start with http:// or https://, not be {url!r}")
    root = url.rstrip("/").removesuffix("/v1")
    try:
        return asyncio.run(_measure(root, model, workload, say))
    except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
        raise ValueError(f"the endpoint at {root} failed: {error or 'it fell silent'}") from None


async def _measure(root: str, model: str | None, load: Workload, say: Callable[[str], object]) -> dict[str, Any]:
    kind, dice = parse_choice(load.kind, *WORKLOADS), random.Random(load.seed)

    def words(count: int) -> str:
        return "".join(f" {word}" for word in dice.choices(WORDS, k=count))

    key = os.environ.get("OPENAI_API_KEY")
    headers, timeout = (
        {"Authorization": f"Bearer {key}"} if key else {},
        aiohttp.ClientTimeout(sock_read=SILENCE_SECONDS),
    )
    async with aiohttp.ClientSession(headers=headers, timeout=timeout) as session:
        if model is None:
            async with await _checked(await session.get(f"{root}/v1/models")) as response:
                model = (await response.json())["data"][0]["id"]
        slots = asyncio.Semaphore(load.concurrency)

        async def ask(prompt: str) -> _Reply:
            async with slots:
                return await _complete(
                    session, root, {"model": model, "prompt": prompt, "max_tokens": load.output_tokens}
                )

        await ask(words(QUESTION_TOKENS))  # an engine's first request is slow
        contexts, rounds = [words(load.tokens - QUESTION_TOKENS) for _ in range(load.sessions)], []
        for number in range(load.rounds):
            say(f"round {number + 1} of {load.rounds}")
            if load.reset_prefix_cache:
                (await _checked(await session.post(f"{root}/reset_prefix_cache"))).release()
            prompts, started = [context + words(QUESTION_TOKENS) for context in contexts], time.perf_counter()
            replies = await asyncio.gather(*map(ask, prompts))
            rounds.append((replies, time.perf_counter() - started))
            if kind == "chat":
                contexts = [prompt + reply.text for prompt, reply in zip(prompts, replies, strict=True)]
            elif kind == "unique":
                contexts = [words(load.tokens - QUESTION_TOKENS) for _ in contexts]
    results = {"first_round": _summary(rounds[:1])}
    return {"model": model, **results, **({"later_rounds": _summary(rounds[1:])} if rounds[1:] else {})}


async def _complete(session: aiohttp.ClientSession, root: str, body: dict[str, Any]) -> _Reply:
    body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
    started, first, text, usage = time.perf_counter(), None, "", dict[str, Any]()
    async with await _checked(await session.post(f"{root}/v1/completions", json=body)) as response:
        async for line in response.content:
            if not line.startswith(b"data:") or b"[DONE]" in line[:13]:
                continue
            event = msgspec.json.decode(line[5:])
            if "error" in event:
                raise ValueError(f"the endpoint failed a request: {event['error']}")
            for choice in event.get("choices") or ():
                first, text = first or time.perf_counter(), text + (choice.get("text") or "")
            usage = event.get("usage") or usage
    if first is None:
        raise ValueError("the endpoint's reply had no token")
    return _Reply(first - started, text, usage)


async def _checked(response: aiohttp.ClientResponse) -> aiohttp.ClientResponse:
    if not response.ok:
        raise ValueError(f"{response.url.path} answered {response.status}: {(await response.text())[:300]}")
    return response


def _summary(rounds: list[tuple[list[_Reply], float]]) -> dict[str, float | None]:
    replies, seconds = [reply for replies, _ in rounds for reply in replies], sum(took for _, took in rounds)
    waits = sorted(1e3 * reply.first_token_seconds for reply in replies)
    prompt, output = (
        sum(reply.usage.get(f"{part}_tokens", 0) for reply in replies) for part in ("prompt", "completion")
    )
    details = [found for reply in replies if (found := reply.usage.get("prompt_tokens_details"))]
    return {
        "requests": len(replies),
        "first_token_ms": statistics.median(waits),
        "first_token_p99_ms": waits[len(waits) * 99 // 100],
        "prompt_tokens_per_s": prompt / seconds,
        "output_tokens_per_s": output / seconds,
        # Unknown if the endpoint does not say; vLLM needs --enable-prompt-tokens-details.
        "hit_rate": sum(found.get("cached_tokens") or 0 for found in details) / prompt if details else None,
    }
