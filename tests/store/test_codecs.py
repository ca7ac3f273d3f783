"""The codecs: lossless is exact, each lossy one has a bounded error, and lossy KV reaches only those who ask."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open

from kvloom.core.keys import LOSSY_CODECS
from kvloom.core.record import BadRecord, Header
from kvloom.store import codecs

from support import CHUNK, RECORD, hit, kvloom_command, prompt, records

FOUR_CHUNKS = prompt(4 * CHUNK)
STEPS = {"int8": 255, "fp8": 28, "int4": 15}  # quantisation steps in a group's range; for fp8, of its widest step


def round_trip(codec, kv, dims):
    """Return the header of `kv`, which is [part, token * the dims], and what it decodes to in other extents."""
    form = ":".join(map(str, [str(kv.dtype).removeprefix("torch."), *dims]))
    header = Header(b"k", b"p", 0, kv.shape[1] // sum(dims), "", "", 1, len(kv), kv[0].nbytes, form=form, codec=codec)
    views = [part.numpy().data for part in kv.view(torch.uint8)]
    header, payload = codecs.encode(header, views, "")
    if not header.encoded_bytes:
        return header, kv
    decoded = torch.empty_like(kv)
    codecs.decode(header, payload[0], [decoded.view(torch.uint8).numpy().reshape(-1).data])
    return header, decoded


def random_kv(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype)


@given(
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.sampled_from([16, 48, 80, 256, 272]),
    st.sampled_from([(64, 64), (80, 80), (192, 128), (576,), (7, 7)]),
)
def test_lossless_gives_every_bit_back_and_each_lossy_codec_stays_within_its_step(dtype, tokens, dims):
    kv = random_kv(3, tokens * sum(dims), dtype=dtype)
    header, decoded = round_trip("lossless", kv, dims)
    has_odd_dims = dims == (7, 7)
    assert torch.equal(decoded, kv)
    assert header.encoded_bytes or has_odd_dims
    for codec, steps in STEPS.items():
        header, decoded = round_trip(codec, kv, dims)
        rounding = 5 * torch.finfo(dtype).eps
        assert (decoded.float() - kv.float()).abs().max() <= (kv.max() - kv.min()).item() / steps * 0.56 + rounding
        assert (header.codec != codec) == has_odd_dims
        assert torch.equal(decoded, kv) == has_odd_dims


@pytest.mark.parametrize(("codec", "min_ratio"), [("lossless", 1.4), ("int8", 1.9), ("fp8", 1.85), ("int4", 3.5)])
def test_sixteen_bit_kv_shrinks(codec, min_ratio):
    header, _ = round_trip(codec, random_kv(4, 256 * 128), (64, 64))
    assert header.kv_bytes / header.encoded_bytes >= min_ratio


def test_keys_are_scaled_by_channel_and_values_by_token():
    keys, values = random_kv(2, 64, 64, dtype=torch.float32)
    keys[:, 0] *= 1000
    values[0] *= 1000

    def error(*sides):
        kv = torch.stack(sides)
        _, decoded = round_trip("int4", kv.view(1, -1), (64, 64))
        return (decoded.view(2, 64, 64) - kv)[:, 1:, 1:].abs().max()

    assert error(keys, values) < 0.3
    assert error(values, keys) > 3


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -1e9])
def test_what_cannot_be_quantised_is_kept_without_loss(value):
    kv = random_kv(2, 64 * 128)
    kv[1, 5000] = value
    header, decoded = round_trip("int4", kv, (64, 64))
    assert header.codec == "lossless"
    assert torch.equal(decoded.view(torch.int16), kv.view(torch.int16))


@pytest.mark.parametrize("codec", ["lossless", *LOSSY_CODECS])
def test_a_payload_that_does_not_fit_its_header_is_a_bad_record(codec):
    header, _ = round_trip(codec, random_kv(2, 64 * 128), (64, 64))
    with pytest.raises(BadRecord):
        codecs.decode(header, memoryview(bytes(1000)), [np.empty(header.kv_bytes, np.uint8).data])


def test_a_daemons_lossless_records_are_smaller_open_anywhere_and_are_checked(
    tmp_path, start_daemon, open_cache, engine
):
    daemon = start_daemon("--disk", tmp_path, "--codec", "lossless")
    cache = open_cache(address=daemon.address, blend=True)
    engine.store(cache, FOUR_CHUNKS)
    cache.flush()
    assert all(path.stat().st_size < 0.8 * RECORD for path in records(tmp_path))
    with safe_open(records(tmp_path)[0], "np") as file:
        assert file.metadata()["codec"] == "lossless"
        assert len(file.get_tensor("tokens")) == CHUNK
    for settings in ({"disk": tmp_path}, {"remote": f"file://{tmp_path}"}):
        assert engine.load(open_cache(**settings), FOUR_CHUNKS) == 4 * CHUNK
    for path in records(tmp_path):
        data = bytearray(path.read_bytes())
        data[4200] ^= 1
        path.write_bytes(data)
    cache = open_cache(disk=tmp_path)
    assert engine.load(cache, FOUR_CHUNKS) == 0
    assert cache.stats()["corrupt_records"] > 0


def test_lossy_kv_reaches_only_clients_with_that_codec(tmp_path, open_cache, engine, route):
    cache = open_cache(disk=tmp_path, codec="int4", blend=True)
    for pool in engine.pools:
        pool.copy_(random_kv(*pool.shape))
    stored = engine.read()[:, :, : len(FOUR_CHUNKS)]
    cache.store(FOUR_CHUNKS, engine.pages, engine.blocks, tiers=["disk"])
    cache.flush()
    engine.wipe()
    assert cache.retrieve(FOUR_CHUNKS, engine.pages, engine.blocks).all()
    assert 0.01 < (engine.read()[:, :, : len(FOUR_CHUNKS)] - stored).abs().max() < 0.3
    assert cache.match(FOUR_CHUNKS)
    for codec in (None, "none", "lossless", "int8"):
        other = open_cache(address=cache.address, codec=codec, blend=True)
        assert (hit(other, FOUR_CHUNKS), engine.load(other, FOUR_CHUNKS), other.match(FOUR_CHUNKS)) == (0, 0, [])
    # Nor does another client's codec touch exact KV.
    exact = open_cache(address=cache.address)
    engine.store(exact, FOUR_CHUNKS, tiers=["disk"])
    exact.flush()
    assert engine.load(exact, FOUR_CHUNKS) == 4 * CHUNK


def test_a_daemon_cannot_make_its_clients_lossy():
    assert "each client's own choice" in kvloom_command("server", "--codec", "int8").stderr
