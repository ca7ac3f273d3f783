"""`blend_separator`: text that is never reused, so that each segment between two is a span of its own."""

from collections.abc import Sequence
from typing import Any

from kvloom.core.prompt import Prompt


class Separator:
    """`tokenizer` is one of transformers', or its name."""

    def __init__(self, text: str | None, tokenizer: Any) -> None:
        self._forms: set[bytes] = set()
        if text is None:
            return
        if tokenizer is None or isinstance(tokenizer, str):
            tokenizer = _load_tokenizer(tokenizer or "")
        # Within a longer text, a blank at either end may join the next word or the last.
        forms = (tokenizer.encode(form, add_special_tokens=False) for form in (text, text.rstrip(), text.strip()))
        self._forms = {bytes(Prompt(ids).packed) for ids in forms if ids}
        if not self._forms:
            raise ValueError(f"'blend_separator' {text!r} has no tokens")

    def breaks(self, prompt: Prompt) -> Sequence[range]:
        found, packed = [], bytes(prompt.packed) if self._forms else b""
        for form in self._forms:
            at = -1
            while (at := packed.find(form, at + 1)) >= 0:
                if not at % 4:
                    found.append(range(at // 4, (at + len(form)) // 4))
        return found


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001 (a bad file can raise anything)
        raise ValueError(f"'blend_separator' needs the model's tokenizer, but {name!r} did not load: {error}") from None
