"""Read-only hooks are served. Any other makes a call run uncached, wherever in the prompt it acts."""

import functools
import threading

import pytest
import torch

from kvloom.engines.transformers.inspection import hooks
from kvloom.engines.transformers.inspection.hook_source import is_read_only_hook

from tiny import check, ids

pytestmark = pytest.mark.usefixtures("unchecked_hits")
PROMPT = ids(70)
RARE_TOKEN = int(PROMPT[0, 30])


def early_positions(_, args, output):
    if output.shape[1] > 20:
        output[:, :10] += 1


def late_positions(_, args, output):
    if output.shape[1] > 60:
        return torch.cat([output[:, :50], output[:, 50:60] + 1, output[:, 60:]], 1)
    return None


def one_token(_, args, output):
    return output + (args[0] == RARE_TOKEN)[..., None] if RARE_TOKEN in args[0] else output


def through_data(_, args, output):
    output.data[:, 20:40].add_(1)


def through_numpy(_, args, output):
    output.numpy()[:, 20:40] += 1


def shift(tensor):
    tensor.data[:, 20:40] = 1


def through_a_helper(_, args, output):
    shift(output)


class SteeringObject:
    def __call__(self, _, args, output):
        if output.shape[1] > 20:
            self.steer(output)

    def steer(self, output):
        torch.add(output, 1, out=output)


UNSEEN_AFTER_A_HIT = [
    early_positions,
    late_positions,
    one_token,
    through_data,
    through_numpy,
    through_a_helper,
    SteeringObject(),
]


@pytest.mark.parametrize("hook", UNSEEN_AFTER_A_HIT, ids=lambda hook: getattr(hook, "__name__", "an object"))
def test_a_hook_that_steers_only_tokens_which_a_hit_would_skip_runs_uncached(cached, hook, monkeypatch):
    cached.warm(PROMPT)
    with cached.model.model.embed_tokens.register_forward_hook(hook):
        assert check(cached, PROMPT) == check(cached, ids(70, seed=1)) == 0
        assert cached.last.reason.startswith("hooks")
        with monkeypatch.context() as patch, pytest.raises(AssertionError, match="not close"):
            patch.setattr(hooks, "is_read_only_hook", lambda _: True)
            check(cached, PROMPT)
    assert (check(cached, PROMPT), check(cached, ids(70, seed=1))) == (64, 0)


class Collector:
    """A streamer, with a method that is a read-only hook."""

    def __init__(self):
        self.seen = []

    def put(self, value):
        self.seen += value.flatten().tolist()

    def end(self):
        pass

    def hook(self, _, args, output):
        self.seen.append(output.norm().item())


def add_in_place(_, args, output):
    output.data.add_(1)


def add_to_early_positions(_, args, output):
    output[:, 20:40].add_(1)


STEERING = {
    "output": lambda module: module.register_forward_hook(lambda _, args, output: output + 1),
    "in place": lambda module: module.register_forward_hook(add_in_place),
    "early positions": lambda module: module.register_forward_hook(add_to_early_positions),
    "input": lambda module: module.register_forward_pre_hook(lambda _, args: (args[0] * 2,)),
}


@pytest.mark.parametrize("steer", STEERING.values(), ids=STEERING)
def test_a_hook_that_is_taken_for_read_only_but_steers_neither_loads_nor_stores(cached, steer, monkeypatch):
    monkeypatch.setattr(hooks, "is_read_only_hook", lambda _: True)
    cached.warm(PROMPT)
    with steer(cached.model.model.layers[0].mlp):
        assert check(cached, PROMPT) == check(cached, ids(70, seed=1)) == 0
        assert cached.last.reason.startswith("hooks")
        streamer = Collector()
        output = cached.generate(PROMPT, max_new_tokens=3, streamer=streamer)
        assert streamer.seen == output[0].tolist()
    assert (check(cached, PROMPT), check(cached, ids(70, seed=1))) == (64, 0)


def test_a_global_hook_runs_uncached(cached):
    cached.warm(PROMPT)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert check(cached, PROMPT) == 0
    assert cached.last.reason.startswith("hooks")


def test_a_hook_that_is_added_during_a_call_keeps_it_from_storing(cached):
    def add_hook(tokens, scores):
        cached.model.model.embed_tokens.register_forward_hook(one_token)
        return scores

    cached.generate(PROMPT, max_new_tokens=2, logits_processor=[add_hook])
    assert cached.last.reason.startswith("hooks")
    assert not cached.stats()["entries"]


def test_the_usual_ways_to_read_are_told_from_ways_to_write():
    seen = []
    by_name = {}
    counts = [0]
    calls = 0

    def keeps(_, args, output):
        by_name["layer"] = (output[0] if isinstance(output, tuple) else output).detach().cpu()
        return output

    def counts_tokens(_, args, kwargs):
        nonlocal calls
        calls += 1
        if (tokens := kwargs.get("input_ids")) is not None:
            counts[0] += tokens.shape[1]

    @torch.no_grad()
    def named(name, module, args, output):
        print(f"{name} {type(module).__name__}", torch.linalg.norm(output))

    def replaces_an_argument(_, args, kwargs):
        kwargs["attention_mask"] = None

    def updates_arguments(_, args, kwargs):
        kwargs.update(attention_mask=None)

    def edits_its_module(module, args):
        module.scaling = 1.0

    def returns_a_default(_, args, output, other=None):
        return other

    def works_in_place(_, args, output):
        torch.nn.functional.relu(output, inplace=True)

    def rebinds(_, args, output):
        if args:
            output = output + 1
        return output

    reading = [keeps, counts_tokens, functools.partial(named, "mlp"), Collector().hook, lambda *args: seen.append(args)]
    writing = [replaces_an_argument, updates_arguments, edits_its_module, returns_a_default, works_in_place, rebinds]
    without_source = eval("lambda *args: None")
    assert [hook for hook in reading if not is_read_only_hook(hook)] == []
    assert [hook for hook in (*writing, without_source) if is_read_only_hook(hook)] == []


def test_a_read_only_hook_sees_the_callers_tokens_and_none_of_the_checks(wrap, cached):
    widths = []

    def hook(_, args):
        widths.append(args[0].shape[1])

    embedding = cached.model.model.embed_tokens
    embedding.register_forward_pre_hook(hook)
    second = wrap(cached.model)
    for _ in range(2):
        second.generate(PROMPT, max_new_tokens=2)
    assert (widths, second.last.exact_tokens) == ([70, 1, 6, 1], 64)
    with hooks.hidden_from_hooks(cached.model):
        embedding(ids(3))
        other = threading.Thread(target=embedding, args=[ids(4)])
        other.start()
        other.join()
    assert widths[4:] == [4]
    assert list(embedding._forward_pre_hooks.values()) == [hook]
