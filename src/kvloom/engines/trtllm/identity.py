"""Whose KV it is. A request is read at its lookup, since the scheduler's later output leaves all of this out."""

import json
import secrets
from typing import Any

from kvloom.checkpoint import Identity, Unidentified, file_digests
from kvloom.core.fingerprint import fingerprint
from kvloom.core.prompt import Media, Prompt
from kvloom.engines.bypass import Bypass
from kvloom.engines.identity import digest, specialise
from kvloom.engines.trtllm.weights import identify_weights, model_folder, reads_own_files

_SHAPE_KV = ("dtype", "attn_backend", "model_kwargs", "quant_config", "lora_config", "tensor_parallel_size")
_SHAPE_MEDIA = ("video_pruning_rate", "multimodal_config")
_MEDIA_WORDS = ("vision", "image", "video", "audio", "sound")


def check_engine(args: Any) -> None:
    unsupported = {
        "pipeline or context parallelism": max(args.pipeline_parallel_size, args.context_parallel_size) > 1,
        "attention data parallelism": args.enable_attention_dp,
        "an engine without block reuse, which drops what is loaded": not args.kv_cache_config.enable_block_reuse,
        "max_attention_window": args.kv_cache_config.max_attention_window,
        "speculative decoding": args.speculative_config,
        "sparse attention": getattr(args, "sparse_attention_config", None),
        "NVFP4 KV, whose scales are in a pool of their own": "fp4" in str(args.kv_cache_config.dtype).lower(),
        "weights that are not read from the model's own files": not reads_own_files(args),
        "a worker extension, which may update the weights unseen": getattr(args, "ray_worker_extension_cls", None),
    }
    _refuse(unsupported)


def _refuse(unsupported: dict[str, object]) -> None:
    for what, found in unsupported.items():
        if found:
            raise ValueError(f"kvloom does not support {what} in TensorRT-LLM; run without its connector")


class Identities:
    """Of this rank's model, and of requests. With a `doubt`, the model's identity lasts only for this run."""

    def __init__(self, args: Any, engine_version: str) -> None:
        try:
            folder = model_folder(args)
            config = json.loads((folder / "config.json").read_bytes())
        except (Unidentified, OSError) as error:
            raise ValueError(f"kvloom needs the model's own config.json: {error}") from None
        self.doubt = ""
        try:
            weights = identify_weights(args, folder)
        except Unidentified as doubt:
            self.doubt = str(doubt)
            weights = Identity(secrets.token_hex(32))
        settings = {name: getattr(args, name, None) for name in (*_SHAPE_KV, *_SHAPE_MEDIA)}
        settings["tokens_per_block"] = args.kv_cache_config.tokens_per_block
        settings |= {"kv": args.kv_cache_config.dtype, "files": file_digests(folder.glob("*processor_config.json"))}
        settings["engine"] = ["trtllm", engine_version]
        self.model = weights.map(lambda checkpoint: specialise(checkpoint, settings))
        self._takes_media = any(word in name for name in config for word in _MEDIA_WORDS)
        text = config | (config.get("text_config") or {}) | (getattr(args, "model_kwargs", None) or {})
        slides = (text.get("sliding_window") and text.get("use_sliding_window", True)) or text.get(
            "attention_chunk_size"
        )
        _refuse(
            {
                "sliding windows, whose blocks are taken back unannounced": slides,
                "encoder-decoder models": text.get("is_encoder_decoder"),
            }
        )
        self._vocabulary = text.get("vocab_size")
        self.latent_width: int = (text.get("kv_lora_rank") or 0) + (text.get("qk_rope_head_dim") or 0)  # MLA's, a token
        self._adapters: dict[int, str | None] = {}
        self._adapter_paths: dict[int, str | None] = {}

    def prompt(self, request: Any) -> Prompt:
        """Raises `Bypass`."""
        adapter, tokens = self._adapter(request), request.get_tokens(0)
        if not hasattr(request, "cache_salt") and request.cache_salt_id is not None:
            raise Bypass("salt", "this version of the engine passes on only 64 bits of a salt")
        if request.position_ids is not None:
            raise Bypass("positions", "the request gives its own positions")
        if hashes := request.multimodal_hashes:
            places = zip(hashes, request.multimodal_positions, request.multimodal_lengths, strict=True)
            options = _processor_options(request)
            media = [Media(f"{words} {options}", offset, length) for words, offset, length in places]
        elif self._takes_media or not self._vocabulary or max(tokens) >= self._vocabulary:
            raise Bypass("media", "the request may have media or embeddings, and has no hashes of them")
        else:
            media = []
        return Prompt(tokens, media, adapter, getattr(request, "cache_salt", None))

    def _adapter(self, request: Any) -> str | None:
        """The engine knows an adapter by a number, and is sent its tensors only while it does not hold them."""
        if (number := request.lora_task_id) is None:
            return None
        tensors = {"weights": request.lora_weights, "config": request.lora_config}
        sent = None if request.lora_weights is None else fingerprint({k: digest(v) for k, v in tensors.items()}, {})
        path = getattr(request, "py_lora_path", None)  # from which a rank reads an adapter that it has dropped
        has_other_tensors = self._adapters.setdefault(number, sent) != sent and sent is not None
        if self._adapter_paths.setdefault(number, path) != path or has_other_tensors:
            self._adapters[number] = None  # for good: the engine's own caches now mix the two
        if (adapter := self._adapters[number]) is None:
            raise Bypass("adapter", f"adapter {number} first came without its tensors, or has had two sets of them")
        return adapter


def _processor_options(request: Any) -> str:
    """The engine's hash of a request's `mm_processor_kwargs`, which the hashes of its media leave out."""
    if (processed := getattr(request, "py_multimodal_data", None)) is None:
        return ""
    if (options := processed.get("mm_processor_kwargs_hash")) is None:
        raise Bypass("media", "the engine gives no hash of the request's mm_processor_kwargs")
    return str(options)
