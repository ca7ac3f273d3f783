"""Time to first token on a long text: cold, from RAM, and from disk in a new process.

Run as a module, this is that new process: it reads a `_Job` on stdin and prints its answers as JSON.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import msgspec
import torch
import transformers

from kvloom.engines.transformers import CachedModel

NEW_TOKENS = 32
SETTINGS = {"tail": True, "timeout": 60}


class Answer(msgspec.Struct):
    first_token_ms: float
    tokens: list[int]
    reused: dict[str, int]  # tokens by tier


class Question(msgspec.Struct):
    question: str
    prompt_tokens: int
    answer: str
    runs: dict[str, Answer]  # "cold", "memory" and "disk"
    speedups: dict[str, float]
    equal: bool


class Report(msgspec.Struct):
    model: str
    text_tokens: int
    questions: list[Question]


class _Job(msgspec.Struct):
    model: str
    disk: str
    memory: int
    prompts: list[list[int]]


class Clock:
    """A streamer. It is given the prompt, and then each new token."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def measure(name: str, text: str, most: int | None, questions: list[str], say: Callable[[str], object]) -> Report:
    """The text is cut to `most` tokens, or else to what the model's context holds."""
    say(f"loading {name}; the first run downloads it")
    tokenizer, model = load(transformers.AutoTokenizer, name), load_model(name)
    if not tokenizer.chat_template:
        raise ValueError(f"{name} has no chat template; choose a chat model")
    config = model.config.get_text_config()

    def prompt(text: str, question: str) -> list[int]:
        chat = [{"role": "user", "content": f"{text}\n\nAnswer from the text above. {question}"}]
        return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"])

    room = config.max_position_embeddings - max(len(prompt("", question)) for question in questions) - 2 * NEW_TOKENS
    if room <= 0:
        raise ValueError(f"a question leaves no room for the text in {config.max_position_embeddings} tokens")
    ids = tokenizer(text[: 32 * room], add_special_tokens=False)["input_ids"]
    if len(ids) > room and not most:
        say(f"the text is longer than the model's context, so only its first {room:,} tokens are used")
    ids = ids[: min(room, most or room)]
    text = tokenizer.decode(ids)
    prompts, cold = [prompt(text, question) for question in questions], []
    for number, tokens in enumerate(prompts, 1):
        say(f"question {number}, cold: computing all {len(tokens):,} tokens")
        cold.append(answer(model, tokens))
    with tempfile.TemporaryDirectory(prefix="kvloom-demo-") as disk:
        job = _Job(name, disk, kv_bytes(config, len(ids) + 1024), prompts)
        with CachedModel(model, disk=disk, memory=job.memory, **SETTINGS) as cached:
            say("reading the text once, into the cache")
            cached.warm(prompt(text, ""))
            if cached.last.reason:
                raise ValueError(f"{name} cannot be cached ({cached.last.reason})")
            say("answering from RAM")
            memory = [answer(cached, tokens) for tokens in prompts]
        say("answering from disk, in a new process")
        from_disk = _in_new_process(job)
    rows = []
    for question, tokens, *answers in zip(questions, prompts, cold, memory, from_disk, strict=True):
        runs = dict(zip(("cold", "memory", "disk"), answers, strict=True))
        speedups = {tier: answers[0].first_token_ms / runs[tier].first_token_ms for tier in ("memory", "disk")}
        said = tokenizer.decode(answers[0].tokens, skip_special_tokens=True)
        rows.append(Question(question, len(tokens), said, runs, speedups, len({(*a.tokens,) for a in answers}) == 1))
    return Report(name, len(ids), rows)


def kv_bytes(config: Any, tokens: int) -> int:
    """At most, in float32."""
    heads = (getattr(config, "num_key_value_heads", 0) or 0) * (getattr(config, "head_dim", 0) or 0)
    return int(8 * config.num_hidden_layers * max(config.hidden_size, heads) * tokens)


def load(kind: Any, name: str, **options: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        raise ValueError(f"cannot load the model {name}: {error}") from None


def load_model(name: str) -> Any:
    model = load(transformers.AutoModelForCausalLM, name, dtype=torch.float32)  # on a CPU, bfloat16 is slower
    answer(model, list(range(64)), new_tokens=2)  # torch's first call is slow, and is no part of any run
    return model


def answer(model: Any, prompt: list[int], new_tokens: int = NEW_TOKENS, **options: Any) -> Answer:
    ids = torch.tensor([prompt])
    if cached := isinstance(model, CachedModel):
        model.flush()  # so that no write of an earlier run competes for the cores
    clock = Clock()
    output = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=new_tokens,
        do_sample=False,
        streamer=clock,
        **options,
    )
    first_token_ms = 1e3 * (clock.times[2] - clock.times[0])
    return Answer(first_token_ms, output[0, len(prompt) :].tolist(), model.last.tiers if cached else {})


def _in_new_process(job: _Job) -> list[Answer]:
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=msgspec.json.encode(job), stdout=subprocess.PIPE, check=True)
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=list[Answer])


def _answer_from_disk(job: _Job) -> None:
    model, answers = load_model(job.model), []
    for prompt in job.prompts:  # each starts with empty RAM
        with CachedModel(model, disk=job.disk, memory=job.memory, **SETTINGS) as cached:
            answers.append(answer(cached, prompt))
    print(msgspec.json.encode(answers).decode())


if __name__ == "__main__":
    _answer_from_disk(msgspec.json.decode(sys.stdin.buffer.read(), type=_Job))
