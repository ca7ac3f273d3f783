"""A record reads back as it was written, and any damage to it is found."""

import pytest
from safetensors import safe_open

from kvloom.core import record

PAYLOAD = bytes(range(48))
HEADER = record.Header(
    key=b"k" * 32,
    parent=b"p" * 32,
    position=256,
    tokens=256,
    model='a "model"',
    tenant="tenant",
    heads=2,
    layers=3,
    part_bytes=8,
)


def record_bytes():
    return b"".join(record.build_record(HEADER, [memoryview(PAYLOAD)]))


def read(content, key=HEADER.key):
    """Parse and verify a record as a tier does, and return its header."""
    block = content[: record.HEADER_BYTES]
    header = record.parse(block, key, len(content))
    payload_checksum = record.new_checksum()
    payload_checksum.update(content[record.HEADER_BYTES :])
    record.verify(block, payload_checksum)
    return header


def test_a_record_reads_back_and_is_a_safetensors_file(tmp_path):
    assert read(record_bytes()) == HEADER
    (tmp_path / "record").write_bytes(record_bytes())
    with safe_open(tmp_path / "record", "np") as file:
        assert file.get_tensor("kv").tobytes() == PAYLOAD
        assert file.metadata()["key"] == HEADER.key.hex()


def test_no_flipped_bit_goes_unseen():
    good = record_bytes()
    for bit in range(8 * len(good)):
        bad = bytearray(good)
        bad[bit // 8] ^= 1 << bit % 8
        with pytest.raises(record.BadRecord):
            read(bytes(bad))


@pytest.mark.parametrize("length", [0, 7, 300, 4096, 4100, 5000])
def test_a_record_of_another_length_is_refused(length):
    with pytest.raises(record.BadRecord):
        read((record_bytes() + bytes(1000))[:length])


def test_a_record_under_another_key_is_refused():
    with pytest.raises(record.BadRecord, match="key"):
        read(record_bytes(), b"x" * 32)


def test_unknown_fields_are_ignored():
    newer = record_bytes()[:4096].replace(b'"codec"', b'"new":"x","codec"')[:4096]
    assert record.parse(newer, HEADER.key, 4096 + len(PAYLOAD)) == HEADER
