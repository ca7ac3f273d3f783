"""The samples of vLLM's weights that are checked in each step that copies. It needs no vLLM."""

import pytest
import torch

from kvloom.client.copy.gpu.driver import CallList
from kvloom.engines.vllm import weight_samples
from kvloom.engines.vllm.weight_samples import WeightSamples

from support import Engine

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["on_cpu", "triton", "torch"])
def weights(request, monkeypatch):
    if request.param != "on_cpu":
        request.getfixturevalue("runtime")
    if request.param == "torch":
        monkeypatch.setattr(weight_samples, "open_driver", lambda device: 1 / 0)
    torch.manual_seed(0)
    sizes = [(64, 48), (7,), (300, 5), (1,)]
    tensors = [torch.randn(size).to(dtype) for size in sizes for dtype in (torch.bfloat16, torch.float32)]
    return [torch.nn.Parameter(tensor.to(Engine.device)) for tensor in tensors]


def test_a_change_to_any_weight_is_noticed_once(weights):
    samples = WeightSamples()
    samples.have_changed(weights)
    assert not samples.have_changed(weights)
    for weight in weights:
        weight.data.mul_(1.2)
        assert [samples.have_changed(weights), samples.have_changed(weights)] == [True, False]


def test_a_weight_that_moves_counts_as_changed_only_if_its_values_differ(weights):
    samples = WeightSamples()
    samples.have_changed(weights)
    old = weights[0].data
    weights[0].data = old.clone()
    old.zero_()
    assert not samples.have_changed(weights)
    weights[0].data = weights[0].data * 2
    assert samples.have_changed(weights)
    assert [samples.have_changed(weights[1:]), samples.have_changed(weights[1:])] == [True, False]


@pytest.mark.parametrize("weights", ["triton"], indirect=True)
def test_on_a_gpu_a_check_is_one_kernel_behind_the_engines_work(weights, runtime, monkeypatch):
    samples = WeightSamples()
    samples.have_changed(weights)
    weights[2].data.add_(0)  # loads the kernel
    calls = []
    run = CallList.run
    monkeypatch.setattr(CallList, "run", lambda self: calls.append(len(self)) or run(self))
    monkeypatch.setattr(torch.Tensor, "cpu", None)
    with runtime.stream(runtime.Stream()):
        runtime._sleep(10**8)
        weights[2].data.add_(1)
        assert samples.have_changed(weights)
    assert calls == [1]


@pytest.mark.parametrize("transposed", [False, True])
def test_samples_lie_all_over_a_square_weight(weights, transposed):
    square = torch.ones(1024, 1024).to(Engine.device)
    weight = square.t() if transposed else square
    samples = WeightSamples()
    samples.have_changed([weight])
    for part in (square[:, 16:], square[16:], square[:, :512], square[512:]):
        part.add_(1)
        assert [samples.have_changed([weight]), samples.have_changed([weight])] == [True, False]
