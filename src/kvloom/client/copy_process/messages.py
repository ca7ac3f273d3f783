"""What an engine and its copier say to each other. Each order has a connection of its own.

The copier answers with a `Report`. While that is not `done`, it waits for `Next`, or for the engine's half-close.
"""

import json
from typing import Self

import msgspec
import numpy as np

from kvloom.client.copy_process.sharing import SharedPages
from kvloom.client.pages import Pages
from kvloom.client.transfer import Job, Progress
from kvloom.core import protocol
from kvloom.core.keys import Chain
from kvloom.core.model import Model
from kvloom.core.prompt import Media, Prompt
from kvloom.core.protocol import Channel as Channel


class _Order(msgspec.Struct, tag=True):
    pass


class Attach(_Order):
    """From now on, `name` stands for these pages and this cache's daemon."""

    name: int
    cache: int
    address: str
    timeout: float
    threads: int
    staging: int
    pages: SharedPages


class Detach(_Order):
    """With neither, it only shows that the copier is alive."""

    names: list[int] = []
    cache: int | None = None


class Move(_Order):
    name: int
    tokens: bytes
    about: str  # the rest of the prompt and the model, as JSON, which takes any string and any integer
    keys: list[bytes]
    chain: tuple[int, int, bool, frozenset[int]]
    blocks: list[list[int]]
    span: tuple[int, int]
    options: tuple[bool, bool, bool, list[str] | None, bool, str, protocol.ModelSpec | None, int]

    @classmethod
    def of(cls, name: int, job: Job) -> Self:
        chain, prompt, model = job.chain, job.chain.prompt, job.chain.model
        media = [(list(x.id) if isinstance(x.id, bytes) else x.id, x.offset, x.length) for x in prompt.media]
        shape = model.layers, model.kv_heads, model.head_dim, model.dtype_name, model.value_dim, model.windows
        about = json.dumps([media, prompt.adapter, prompt.salt, dict(prompt.tags), model.fingerprint, *shape])
        sizes = chain.chunk_size, chain.tokens, chain.window_only, chain.ignored_kinds
        span = job.span.start, job.span.stop
        options = job.storing, job.by_layer, job.tail, job.tiers, job.text, job.codec, job.card, job.expires
        return cls(name, bytes(prompt.packed), about, chain.keys, sizes, job.blocks.tolist(), span, options)

    def job(self, pages: Pages) -> Job:
        items, adapter, salt, tags, *model = json.loads(self.about)
        media = [Media(bytes(name) if isinstance(name, list) else name, *place) for name, *place in items]
        prompt = Prompt(np.frombuffer(self.tokens, "<u4"), media, adapter, salt, tags)
        chunk_size, tokens, window_only, ignored_kinds = self.chain
        chain = Chain(prompt, Model(*model), chunk_size, self.keys, tokens, window_only, ignored_kinds)
        return Job(chain, pages, np.array(self.blocks, np.int64), range(*self.span), *self.options)


class Next(_Order):
    pass


class Report(msgspec.Struct):
    done: bool = True  # and the copier will not touch the pages again
    progress: Progress | None = None
    faults: dict[str, int] = {}  # that did not end the job
    failure: tuple[str, str] | None = None  # a reason and its detail


Order = Attach | Detach | Move | Next
