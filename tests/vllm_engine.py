"""A real vLLM engine in a process of its own. Each public method of `Driver` can be called on a `Vllm`."""

import contextlib
import json
import multiprocessing
import os
import traceback
from importlib.metadata import version

import numpy as np
import torch

from forks import join_or_kill, start_fork

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_WAIT_POLICY": "PASSIVE",
}
COLD = {"kvloom.skip_load": True, "kvloom.skip_save": True}


def is_old():
    return version("vllm").startswith("0.32")


def connector(role="kv_both", **settings):
    return {"kv_connector": "KVLoomConnector", "kv_role": role, "kv_connector_extra_config": settings}


def tokens(length, seed=0):
    """Those of one seed are prefixes of each other."""
    return np.random.default_rng(seed).integers(10, 190, length).tolist()


def same(got, wanted):
    return got["tokens"] == wanted["tokens"] and np.allclose(got["logprobs"], wanted["logprobs"], atol=5e-4)


class Checks:
    def check(self, *requests):
        """The tokens loaded for each. It checks that each answer is what the engine computes with no cache."""
        got = self.generate(*requests)
        wanted = self.generate(*(request | {"params": COLD} for request in requests))
        assert all(map(same, got, wanted)), "an answer differs from the cold one"
        return [answer["kvloom"]["exact_tokens"] for answer in got]


class Vllm(Checks):
    """Its process is a fork of one that has imported vLLM, which is most of a start's time.

    The process first adds `environment` to its own, and runs `first`: a function, or the text of a program.
    """

    def __init__(self, model, transfer, first="", environment=None, **options):
        environment = os.environ | ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (environment or {})
        self._pipe, theirs = multiprocessing.Pipe()
        with theirs:
            self.process = start_fork("vllm_preload", environment, _serve, theirs, first)
        try:
            self.start(str(model), transfer, **options)
        except BaseException:
            self.close()
            raise

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self._pipe.send(json.dumps([method, args, kwargs], default=str))
            try:
                failed, result = json.loads(self._pipe.recv())
            except (EOFError, OSError):
                self.process.join(30)
                raise RuntimeError(f"the engine died with the status {self.process.exitcode}") from None
            if failed:
                raise RuntimeError(result)
            return result

        return call

    def close(self):
        self._pipe.close()
        join_or_kill(self.process, timeout=30)


def _serve(pipe, first):
    if callable(first):
        first()
    else:
        exec(first, {})
    driver = Driver()
    with contextlib.suppress(EOFError):
        while True:
            method, args, kwargs = json.loads(pipe.recv())
            try:
                reply = False, getattr(driver, method)(*args, **kwargs)
            except Exception:  # noqa: BLE001 (the test gets it)
                reply = True, traceback.format_exc()
            pipe.send(json.dumps(reply))


class Driver:
    def start(self, model, transfer, **options):
        from vllm import LLM

        defaults = {"enforce_eager": True, "dtype": "float32", "kv_cache_memory_bytes": 64 << 20}
        defaults |= {"skip_tokenizer_init": True, "disable_log_stats": False, "gpu_memory_utilization": 0.1}
        self.llm = LLM(model, kv_transfer_config=transfer, **defaults | options)

    def generate(self, *requests, forget=True):
        """With `forget`, vLLM's own prefix cache is emptied first."""
        assert not forget or self.llm.reset_prefix_cache()
        prompts, samplings, loras = zip(*map(self._request, requests), strict=True)
        lora = list(loras) if any(loras) else None
        return list(map(_answer, self.llm.generate(list(prompts), list(samplings), lora_request=lora, use_tqdm=False)))

    def abort_at_every_stage(self, *requests):
        engine = self.llm.llm_engine
        for number, request in enumerate(requests):
            assert self.llm.reset_prefix_cache()
            engine.add_request(str(number), *self._request(request)[:2])
            for _ in range(number % 5):
                engine.step()
            engine.abort_request([str(number)])
            while self.scheduler.has_requests():
                engine.step()

    def settle(self):
        """Step until every save has ended, as `vllm serve` does by itself."""
        while self.scheduler.has_requests():
            self.llm.llm_engine.step()

    def metric(self, name, **labels):
        return sum(m.value for m in self.llm.get_metrics() if m.name == name and labels.items() <= m.labels.items())

    def run(self, code):
        """For what a test must do inside the engine."""
        names = {"llm": self.llm, "driver": self, "torch": torch}
        exec(code, names)
        return names.get("result")

    @property
    def scheduler(self):
        return self.llm.llm_engine.engine_core.engine_core.scheduler

    def _request(self, request):
        """A media item is given as its modality and a seed."""
        from vllm import SamplingParams
        from vllm.lora.request import LoRARequest

        prompt = {"prompt_token_ids": request["tokens"]} if "tokens" in request else {}
        for seed, length in request.get("embeds", ()):
            run = torch.randn(length, 128, generator=torch.Generator().manual_seed(seed))
            prompt["prompt_embeds"] = torch.cat([prompt.get("prompt_embeds", run[:0]), run])
        for modality, seed in request.get("media", ()):
            frames = np.random.default_rng(seed).integers(0, 256, (4, 112, 112, 3), np.uint8)
            sound = frames.ravel()[:16000].astype(np.float32) / 128 - 1, 16000
            item = {"image": frames[0], "video": frames, "audio": sound}[modality]
            prompt.setdefault("multi_modal_data", {}).setdefault(modality, []).append(item)
        prompt |= {k: request[k] for k in ("cache_salt", "multi_modal_uuids", "mm_processor_kwargs") if k in request}
        sampling = {"max_tokens": 4, "temperature": 0, "logprobs": 5, "ignore_eos": True, "detokenize": False}
        extra = {"kv_transfer_params": request.get("params")}
        lora = LoRARequest(**request["lora"]) if "lora" in request else None
        return prompt, SamplingParams(**sampling | request.get("sampling", {}), extra_args=extra), lora


def _answer(output):
    (completion,) = output.outputs
    return {
        "tokens": list(completion.token_ids),
        "logprobs": [sorted(entry.logprob for entry in step.values()) for step in completion.logprobs or ()],
        "cached": output.num_cached_tokens,
        "kvloom": (output.kv_transfer_params or {}).get("kvloom"),
    }
