"""The checkpoints and the request of `sglang-1`, a cache that the first release wrote through SGLang 1.0.1.

With that release beside SGLang, `python -m stored.sglang_pages` in `tests` writes the folder. Never write it again.
"""

import shutil
import tempfile
from pathlib import Path

from stored.engines import write_checkpoint

FOLDER = Path(__file__).parent / "sglang-1"
REQUEST = {"input_ids": [10 + n % 97 for n in range(130)], "cache_salt": "tenant A"}  # of two whole pages
SETTINGS = {"prefetch_threshold": 64}
OPTIONS = {"skip_tokenizer_init": True, "context_length": 512}


def write_plain(folder):
    return write_checkpoint(folder, seed=0)


def write_with_a_stray_file(folder):
    (write_checkpoint(folder, seed=1) / "training_args.bin").write_bytes(b"not weights")
    return folder


def copy_cache(to):
    return str(shutil.copytree(FOLDER, to))


if __name__ == "__main__":
    from sglang_engine import run

    with tempfile.TemporaryDirectory() as work:
        for write in (write_plain, write_with_a_stray_file):
            run(
                write(Path(work, write.__name__)),
                SETTINGS | {"memory": "16MiB", "disk": str(FOLDER)},
                REQUEST,
                **OPTIONS,
            )
