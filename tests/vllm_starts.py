"""What can happen as vLLM starts. Each function runs in the engine's process, which cannot import a test."""

import sys


def during_the_load(*actions, secondary=None):
    """Run `actions` once vLLM has read the weights, and before its loader returns."""
    from vllm.model_executor.model_loader import DefaultModelLoader

    load_weights = DefaultModelLoader.load_weights

    def load_and_act(self, model, model_config):
        if secondary:
            model.secondary_weights = [DefaultModelLoader.Source(str(secondary), None)]
        load_weights(self, model, model_config)
        for action in actions:
            action()

    DefaultModelLoader.load_weights = load_and_act


def download(name):
    from huggingface_hub import snapshot_download

    snapshot_download(name)


def store_as_the_first_release_did():
    from kvloom.checkpoint import Checkpoint, CheckpointIdentity

    identify = Checkpoint.identify
    Checkpoint.identify = lambda *arguments: CheckpointIdentity(identify(*arguments).legacy_fingerprint)


def change_weights_as_the_worker_starts():
    from vllm.v1.worker import cpu_worker

    class OwnWorker(cpu_worker.CPUWorker):
        def load_model(self, **options):
            super().load_model(**options)
            next(self.get_model().parameters()).data.mul_(1.2)

    cpu_worker.CPUWorker = OwnWorker


def add_a_hook_as_the_worker_starts():
    from vllm.v1.worker.gpu_worker import Worker

    load_model = Worker.load_model

    def load_and_steer(self, **options):
        load_model(self, **options)
        self.get_model().model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output * 2)

    Worker.load_model = load_and_steer


def install_a_plugin(folder, source):
    """Give vLLM a plugin whose function `register` is in `source`."""
    (folder / "steering.py").write_text(source)
    metadata = folder / "steering-1.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: steering\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[vllm.general_plugins]\nsteering = steering:register\n")
    sys.path.append(str(folder))


def register_another_llama():
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    class OtherLlama(LlamaForCausalLM):
        def forward(self, input_ids, positions, *args, **kwargs):
            return super().forward(input_ids, positions // 2, *args, **kwargs)

    ModelRegistry.register_model("LlamaForCausalLM", OtherLlama)
