"""The checkpoint and the prompts of `engines-1`, a cache that the first release wrote through its engines.

With that release installed beside vLLM, `python -m stored.engines` in `tests` writes the folder. Never write it again.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

FOLDER = Path(__file__).parent / "engines-1"
CHUNK = 128
SETTINGS = {"memory": "16MiB", "chunk_size": CHUNK, "always_load": True}
# By the engine that stored it. Each has two whole chunks.
PROMPTS = {"transformers": [10 + n % 97 for n in range(260)], "vllm": [10 + n % 89 for n in range(1, 261)]}
SALT = "tenant A"
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 512,
}


def write_checkpoint(folder, seed=0):
    """Write a Llama whose files have the same bytes on every machine."""
    shapes = {"model.embed_tokens": (128, 64), "model.norm": (64,), "lm_head": (128, 64)}
    shapes |= {f"model.layers.0.{name}_layernorm": (64,) for name in ("input", "post_attention")}
    shapes |= {f"model.layers.0.self_attn.{name}_proj": (64, 64) for name in "qkvo"}
    shapes |= {f"model.layers.0.mlp.{name}_proj": (64, 64) for name in ("gate", "up", "down")}
    draw = np.random.RandomState(seed)  # its stream is frozen
    weights = {f"{name}.weight": draw.randint(-64, 64, shape).astype("f4") / 128 for name, shape in shapes.items()}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


def copy_cache(to):
    return str(shutil.copytree(FOLDER, to))


def write_cache(checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    from kvloom.engines.transformers import CachedModel

    from vllm_engine import Vllm, connector

    with CachedModel(AutoModelForCausalLM.from_pretrained(checkpoint), disk=FOLDER, **SETTINGS) as cached:
        cached.generate(torch.tensor([PROMPTS["transformers"]]), salt=SALT, max_new_tokens=1)
    vllm = Vllm(checkpoint, connector(disk=str(FOLDER), **SETTINGS))
    vllm.generate({"tokens": PROMPTS["vllm"], "cache_salt": SALT})
    vllm.settle()
    vllm.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        write_cache(write_checkpoint(Path(work, "model")))
