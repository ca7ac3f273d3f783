"""The copy on the tensors that vLLM makes for an H100."""

import contextlib

import pytest
import torch

from kvloom.engines.vllm.startup import layout

from dry_gpu.engine import MODELS
from gpu_check.copies import measure_host_cost
from gpu_check.pools import LAYOUTS, Pool
from gpu_check.rig import Rig


def layers_of(engine):
    return layout.describe_layers(engine.config, engine.worker.model_runner.kv_cache_config, engine.tensors)


def geometry(layers, tensors):
    """All that a copy depends on, but for the number of blocks and which layers share a storage."""
    views = [view for layer in layers for side in layout.as_pages([layer], tensors).sides for view in side]
    strides = [[step * (size > 1) for size, step in zip(view.shape, view.stride(), strict=True)] for view in views]
    return {
        "layers": sorted(
            (layer.layout.split()[0], layer.block_size, layer.heads, layer.key_dim, layer.dtype) for layer in layers
        ),
        "groups": len({layer.group_id for layer in layers}),
        "strides": sorted(strides),
        "storages": len({view.untyped_storage().data_ptr() for view in views}),
    }


# Each case takes 12 GiB of RAM, so one worker runs them all in turn.
@pytest.mark.xdist_group("full size")
@pytest.mark.parametrize("name", MODELS)
def test_gpu_check_has_vllms_layout_and_a_gib_of_it_takes_at_most_32_calls(start, name):
    engine = start(MODELS[name])
    layers = layers_of(engine)
    assert geometry(layers, engine.tensors) == geometry(*LAYOUTS[name].build(4096, torch.device("cpu")))
    with contextlib.closing(Rig("counting")) as rig:
        pool = Pool(rig.cache, layers, engine.tensors, LAYOUTS[name].ranks, rig.tokens)
        cost = measure_host_cost(pool, rig.repeats)
    print(name, cost)
    assert max(way["calls"] for way in cost.values()) <= 32


@pytest.mark.parametrize("name", MODELS)
def test_the_kernel_gives_every_byte_back(start, name, runtime, open_cache):
    engine = start(MODELS[name] | {"num_hidden_layers": 4})
    tensors = {layer: tensor[:12] for layer, tensor in engine.tensors.items()}
    cache = open_cache(memory="64MiB", chunk_size=256)
    pool = Pool(cache, layers_of(engine), tensors, 1, 576 if name == "hybrid" else 256)
    pool.randomise()
    true = pool.read()
    pool.store(prompt := pool.new_prompt())
    pool.wipe()
    assert not any(map(torch.equal, pool.read(), true))
    pool.load(prompt)
    assert all(map(torch.equal, pool.read(), true))
    assert runtime.launches["kernel"] and not runtime.launches["index_put_"]
