"""What an engine and its copy process say to each other. Each command has a connection of its own.

The copy process answers with a `CopyReply`. While that is not `done`, it waits for `NextLayer`, or for the engine's
half-close.
"""

import json
from typing import Self

import msgspec
import numpy as np

from kvloom.client.copy_process.sharing import SharedPages
from kvloom.client.pages import Pages
from kvloom.client.transfer import CopyRequest, LoadResult, StoreOptions
from kvloom.core.keys import KeyChain
from kvloom.core.model import Model
from kvloom.core.prompt import Media, Prompt


class EncodedRequest(msgspec.Struct):
    """A `CopyRequest` whose pages the copy process has mapped."""

    pages_id: int
    packed_tokens: bytes
    prompt_and_model: str  # the rest of both, as JSON, which unlike msgpack takes any string and any integer
    keys: list[bytes]
    chunk_size: int
    num_chain_tokens: int
    window_only: bool
    ignored_kinds: frozenset[int]
    blocks: list[list[int]]
    start: int
    stop: int
    allow_tail: bool

    @classmethod
    def of(cls, pages_id: int, request: CopyRequest) -> Self:
        """Encode a request."""
        chain = request.chain
        prompt = chain.prompt
        model = chain.model
        media = [(list(x.id) if isinstance(x.id, bytes) else x.id, x.offset, x.length) for x in prompt.media]
        prompt_fields = [media, prompt.adapter, prompt.salt, dict(prompt.tags)]
        shape = [model.layers, model.kv_heads, model.head_dim, model.dtype_name, model.value_dim, model.windows]
        return cls(
            pages_id=pages_id,
            packed_tokens=bytes(prompt.token_bytes),
            prompt_and_model=json.dumps([prompt_fields, [model.fingerprint, *shape]]),
            keys=chain.keys,
            chunk_size=chain.chunk_size,
            num_chain_tokens=chain.num_tokens,
            window_only=chain.window_only,
            ignored_kinds=chain.ignored_kinds,
            blocks=request.blocks.tolist(),
            start=request.span.start,
            stop=request.span.stop,
            allow_tail=request.allow_tail,
        )

    def decode(self, pages: Pages) -> CopyRequest:
        """Return the request, with this process's view of its pages."""
        (media_fields, adapter, salt, tags), model_fields = json.loads(self.prompt_and_model)
        media = []
        for media_id, offset, length in media_fields:
            media.append(Media(bytes(media_id) if isinstance(media_id, list) else media_id, offset, length))
        prompt = Prompt(np.frombuffer(self.packed_tokens, "<u4"), media, adapter, salt, tags)
        model = Model(*model_fields)
        chain = KeyChain(
            prompt, model, self.chunk_size, self.keys, self.num_chain_tokens, self.window_only, self.ignored_kinds
        )
        return CopyRequest(chain, pages, np.array(self.blocks, np.int64), range(self.start, self.stop), self.allow_tail)


class _Tagged(msgspec.Struct, tag=True):
    pass


class Attach(_Tagged):
    """From now on, `pages_id` stands for these pages, and for the daemon of the client `client_id`."""

    pages_id: int
    client_id: int
    address: str
    timeout: float
    threads: int
    staging: int
    pages: SharedPages


class Detach(_Tagged):
    """Forget some pages, or a client. With neither, it only shows that the copy process is alive."""

    pages_ids: list[int] = []
    client_id: int | None = None


class LoadCommand(_Tagged):
    """Run `LocalTransfers.load` or `load_layers`."""

    request: EncodedRequest
    by_layer: bool = False


class StoreCommand(_Tagged):
    """Run `LocalTransfers.store` or `store_layers`."""

    request: EncodedRequest
    options: StoreOptions
    by_layer: bool = False


class NextLayer(_Tagged):
    """Go on with a layer-by-layer copy."""


class CopyReply(msgspec.Struct):
    """The state of a command."""

    done: bool = True  # and the copy process will not touch the pages again
    loaded: LoadResult | None = None
    stored_tokens: int = 0
    faults: dict[str, int] = {}  # that the copy process has counted, by reason
    failure: tuple[str, str] | None = None  # the reason and the detail of a fault that ended the command
    progress: int = 0  # in the reply to a `Detach`: it grows while any load or store gets on


CopyCommand = Attach | Detach | LoadCommand | StoreCommand | NextLayer
