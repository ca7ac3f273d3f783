"""The saves that the workers have not finished yet."""

import itertools
from collections import Counter
from typing import Any

from kvloom.engines.vllm.messages import Move
from kvloom.prompt import Prompt

SAMPLE = 32  # tokens


class Saves:
    def __init__(self) -> None:
        self.names = map(str, itertools.count())
        self._under_way: dict[str, Move] = {}
        self._ranks_done = Counter[str]()

    def __bool__(self) -> bool:
        return bool(self._under_way)

    def started(self, save: Move) -> None:
        self._under_way[save.name] = save

    def done(self, names: list[str], ranks: int) -> None:
        """Each rank names each save once."""
        self._ranks_done.update(names)
        for name in {name for name in names if self._ranks_done[name] == ranks}:
            del self._ranks_done[name], self._under_way[name]

    def would_lengthen(self, request: Any, text: Prompt, lora_id: int | None, held: int, chunk_size: int) -> bool:
        """Whether a hit would be longer after one of them. Waiting for that beats computing the same KV."""
        for save in self._under_way.values():
            theirs, probe = save.prompt, min(max(save.start, held) + chunk_size, save.end)
            if (theirs.salt, theirs.tags, save.lora_id) != (text.salt, text.tags, lora_id) or not held < probe < len(
                text
            ):
                continue
            ids = (item.identifier for item in request.mm_features if item.mm_position.offset < probe)
            if theirs.packed[: 4 * probe] == text.packed[: 4 * probe] and all(
                name in str(theirs.media) for name in ids
            ):
                return True
        return False

    def would_match(self, text: Prompt, held: int) -> bool:
        """Whether one of them has text of this prompt, anywhere past `held`. It judges by a few tokens of each."""
        packed = bytes(text.packed[4 * held :])
        for save in self._under_way.values():
            middle = (save.start + save.end) // 2
            sample = bytes(save.prompt.packed[4 * middle : 4 * (middle + SAMPLE)])
            if (save.prompt.salt, save.prompt.tags) == (text.salt, text.tags) and sample in packed:
                return True
        return False
