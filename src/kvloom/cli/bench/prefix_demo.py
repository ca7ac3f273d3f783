"""The runs of `kvloom demo`: TTFT on a long text, cold, from RAM, and from disk in a new process.

Run as a module, this is that new process. It reads a `_DiskRun` from stdin, and prints its answers as JSON.
"""

import subprocess
import sys
import tempfile
from typing import Any

import msgspec

from kvloom.cli.bench.harness import CALL_TIMEOUT_SECONDS
from kvloom.cli.bench.real_model import (
    ANSWER_TOKENS,
    MAX_CHARACTERS_PER_TOKEN,
    TimedAnswer,
    generate_answer,
    load_model,
    load_tokenizer,
    max_kv_bytes,
)
from kvloom.cli.output import ReportProgress
from kvloom.cli.tokenizing import Tokenizer
from kvloom.engines.transformers import CachedModel

SPARE_CACHE_TOKENS = 1024  # for the questions and the answers


class QuestionResult(msgspec.Struct):
    """The three runs of one question."""

    question: str
    prompt_tokens: int
    answer: str  # of the cold run
    runs: dict[str, TimedAnswer]  # "cold", "memory" and "disk"
    speedups: dict[str, float]  # "memory" and "disk"
    equal: bool  # all three answers are


class PrefixDemoReport(msgspec.Struct):
    """What `kvloom demo --json` prints."""

    model: str
    text_tokens: int
    questions: list[QuestionResult]


class _DiskRun(msgspec.Struct):
    """What the new process needs to know."""

    model_name: str
    disk: str
    memory_bytes: int
    prompts: list[list[int]]


def measure(
    model_name: str, text: str, max_tokens: int | None, questions: list[str], progress: ReportProgress
) -> PrefixDemoReport:
    """Answer each question in the three ways. The text is cut to `max_tokens`, and to fit the model's context."""
    progress(f"loading {model_name}; the first run downloads it")
    tokenizer = load_tokenizer(model_name)
    model = load_model(model_name)
    if not tokenizer.chat_template:
        raise ValueError(f"{model_name} has no chat template; choose a chat model")
    config = model.config.get_text_config()

    room = _room_for_text(tokenizer, questions, config.max_position_embeddings)
    text_ids = tokenizer(text[: room * MAX_CHARACTERS_PER_TOKEN], add_special_tokens=False)["input_ids"]
    if len(text_ids) > room and not max_tokens:
        progress(f"the text is longer than the model's context, so only its first {room:,} tokens are used")
    text_ids = text_ids[: min(room, max_tokens or room)]
    text = tokenizer.decode(text_ids)
    prompts = [_make_prompt(tokenizer, text, question) for question in questions]

    cold = []
    for number, prompt in enumerate(prompts, start=1):
        progress(f"question {number}, cold: computing all {len(prompt):,} tokens")
        cold.append(generate_answer(model, prompt))

    memory_bytes = max_kv_bytes(config, len(text_ids) + SPARE_CACHE_TOKENS)
    with tempfile.TemporaryDirectory(prefix="kvloom-demo-") as disk:
        with _with_cache(model, disk, memory_bytes) as cached_model:
            progress("reading the text once, into the cache")
            cached_model.warm(_make_prompt(tokenizer, text, question=""))
            if cached_model.last.reason:
                raise ValueError(f"{model_name} cannot be cached ({cached_model.last.reason})")
            progress("answering from RAM")
            from_memory = [generate_answer(cached_model, prompt) for prompt in prompts]
        progress("answering from disk, in a new process")
        from_disk = _answer_in_new_process(_DiskRun(model_name, disk, memory_bytes, prompts))

    results = []
    for index, question in enumerate(questions):
        runs = {"cold": cold[index], "memory": from_memory[index], "disk": from_disk[index]}
        results.append(_compare_runs(tokenizer, question, len(prompts[index]), runs))
    return PrefixDemoReport(model_name, len(text_ids), results)


def _make_prompt(tokenizer: Tokenizer, text: str, question: str) -> list[int]:
    chat = [{"role": "user", "content": f"{text}\n\nAnswer from the text above. {question}"}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"])


def _room_for_text(tokenizer: Tokenizer, questions: list[str], max_model_len: int) -> int:
    """Return how many tokens of text fit in the model's context, beside the longest question and an answer."""
    longest_question = max(len(_make_prompt(tokenizer, "", question)) for question in questions)
    room = max_model_len - longest_question - 2 * ANSWER_TOKENS
    if room <= 0:
        raise ValueError(f"a question leaves no room for the text in {max_model_len} tokens")
    return room


def _with_cache(model: Any, disk: str, memory_bytes: int) -> CachedModel:
    return CachedModel(model, disk=disk, memory=memory_bytes, tail=True, timeout=CALL_TIMEOUT_SECONDS)


def _compare_runs(
    tokenizer: Tokenizer, question: str, num_prompt_tokens: int, runs: dict[str, TimedAnswer]
) -> QuestionResult:
    cold = runs["cold"]
    return QuestionResult(
        question=question,
        prompt_tokens=num_prompt_tokens,
        answer=tokenizer.decode(cold.tokens, skip_special_tokens=True),
        runs=runs,
        speedups={tier: cold.first_token_ms / runs[tier].first_token_ms for tier in ("memory", "disk")},
        equal=all(run.tokens == cold.tokens for run in runs.values()),
    )


def _answer_in_new_process(run: _DiskRun) -> list[TimedAnswer]:
    command = [sys.executable, "-P", "-m", __name__]
    process = subprocess.run(command, input=msgspec.json.encode(run), stdout=subprocess.PIPE, check=True)
    return msgspec.json.decode(process.stdout.splitlines()[-1], type=list[TimedAnswer])


def _answer_from_disk(run: _DiskRun) -> list[TimedAnswer]:
    model = load_model(run.model_name)
    answers = []
    for prompt in run.prompts:
        with _with_cache(model, run.disk, run.memory_bytes) as cached_model:  # a new one, so that RAM is empty
            answers.append(generate_answer(cached_model, prompt))
    return answers


def _main() -> None:
    run = msgspec.json.decode(sys.stdin.buffer.read(), type=_DiskRun)
    print(msgspec.json.encode(_answer_from_disk(run)).decode())


if __name__ == "__main__":
    _main()
