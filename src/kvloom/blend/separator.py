"""The setting `blend_separator`: text that is never reused, so that each passage between two is a span of its own."""

from collections.abc import Sequence
from typing import Any

from kvloom.core.prompt import TOKEN_ID_BYTES, Prompt


class Separator:
    """Finds the separator in prompts. With no text, it finds nothing."""

    def __init__(self, text: str | None, tokenizer: Any) -> None:
        """`tokenizer` is one of transformers', or its name. Raise ValueError if the text cannot be encoded."""
        self._patterns: set[bytes] = set()  # the token ids that the text may become, packed as a prompt's are
        if text is None:
            return
        if tokenizer is None or isinstance(tokenizer, str):
            tokenizer = _load_tokenizer(tokenizer or "")
        # Within a longer text, a blank at either end may become part of the neighbouring word's token.
        for variant in (text, text.rstrip(), text.strip()):
            if token_ids := tokenizer.encode(variant, add_special_tokens=False):
                self._patterns.add(bytes(Prompt(token_ids).token_bytes))
        if not self._patterns:
            raise ValueError(f"'blend_separator' {text!r} has no tokens")

    def find_in(self, prompt: Prompt) -> Sequence[range]:
        """Return the positions of each separator in the prompt, in no order."""
        if not self._patterns:
            return []
        token_bytes = bytes(prompt.token_bytes)
        found = []
        for pattern in self._patterns:
            offset = token_bytes.find(pattern)
            while offset >= 0:
                if offset % TOKEN_ID_BYTES == 0:  # otherwise the bytes straddle other tokens
                    found.append(range(offset // TOKEN_ID_BYTES, (offset + len(pattern)) // TOKEN_ID_BYTES))
                offset = token_bytes.find(pattern, offset + 1)
        return found


def _load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001 (a bad file can raise anything)
        raise ValueError(f"'blend_separator' needs the model's tokenizer, but {name!r} did not load: {error}") from None
