"""Turns the engine's request into a `Prompt`: its tokens, and all else that changes their KV.

A request is read at its lookup, since the scheduler's later output leaves all of this out.
"""

from typing import Any

from kvloom.core.fingerprint import compute_fingerprint
from kvloom.core.prompt import Media, Prompt
from kvloom.engines.bypass import Bypass
from kvloom.engines.identity import tensor_sha256
from kvloom.engines.trtllm.identity import ModelFolder

_MEDIA_WORDS = ("vision", "image", "video", "audio", "sound")  # in the config's keys, of a model that takes media


class PromptReader:
    """Reads the requests of one model."""

    def __init__(self, model: ModelFolder) -> None:
        self._takes_media = any(word in key for key in model.config for word in _MEDIA_WORDS)
        self._vocab_size: int | None = model.text_config.get("vocab_size")
        # By the engine's id for a LoRA adapter. A fingerprint is None if the id cannot be trusted.
        self._adapter_fingerprints: dict[int, str | None] = {}
        self._adapter_paths: dict[int, str | None] = {}

    def read(self, request: Any) -> Prompt:
        """Return the request's prompt. Raise `Bypass` if something that changes its KV cannot be identified."""
        adapter = self._identify_adapter(request)  # first, as its tensors may come only this once
        tokens = request.get_tokens(0)
        if not hasattr(request, "cache_salt") and request.cache_salt_id is not None:
            raise Bypass("salt", "this version of the engine passes on only 64 bits of a salt")
        if request.position_ids is not None:
            raise Bypass("positions", "the request gives its own positions")
        media = self._identify_media(request, tokens)
        return Prompt(tokens, media, adapter, salt=getattr(request, "cache_salt", None))

    def _identify_media(self, request: Any, tokens: list[int]) -> list[Media]:
        if request.multimodal_hashes:
            options_hash = _processor_options_hash(request)
            items = zip(
                request.multimodal_hashes, request.multimodal_positions, request.multimodal_lengths, strict=True
            )
            return [Media(f"{item_hash} {options_hash}", offset, length) for item_hash, offset, length in items]
        # A token outside the vocabulary stands for an embedding that came with the request.
        if self._takes_media or not self._vocab_size or max(tokens) >= self._vocab_size:
            raise Bypass("media", "the request may have media or embeddings, and has no hashes of them")
        return []

    def _identify_adapter(self, request: Any) -> str | None:
        """Return the fingerprint of the request's LoRA adapter, or None if it has none.

        The engine knows an adapter by an id, and is sent its tensors only while it does not have them.
        """
        task_id = request.lora_task_id
        if task_id is None:
            return None
        sent_fingerprint = _sent_adapter_fingerprint(request)
        path = getattr(request, "py_lora_path", None)  # from which a rank reads an adapter that it has dropped
        first_fingerprint = self._adapter_fingerprints.setdefault(task_id, sent_fingerprint)
        first_path = self._adapter_paths.setdefault(task_id, path)
        has_other_tensors = sent_fingerprint is not None and sent_fingerprint != first_fingerprint
        if has_other_tensors or path != first_path:
            self._adapter_fingerprints[task_id] = None  # for good, as the engine's own caches now mix the two
        adapter = self._adapter_fingerprints[task_id]
        if adapter is None:
            raise Bypass("adapter", f"adapter {task_id} first came without its tensors, or has had two sets of them")
        return adapter


def _sent_adapter_fingerprint(request: Any) -> str | None:
    """Return the fingerprint of the LoRA tensors that came with the request, or None if none did."""
    if request.lora_weights is None:
        return None
    return compute_fingerprint(
        {"weights": tensor_sha256(request.lora_weights), "config": tensor_sha256(request.lora_config)}, {}
    )


def _processor_options_hash(request: Any) -> str:
    """Return the engine's hash of the request's `mm_processor_kwargs`, which the hashes of its media leave out."""
    multimodal_data = getattr(request, "py_multimodal_data", None)
    if multimodal_data is None:
        return ""
    options_hash = multimodal_data.get("mm_processor_kwargs_hash")
    if options_hash is None:
        raise Bypass("media", "the engine gives no hash of the request's mm_processor_kwargs")
    return str(options_hash)
