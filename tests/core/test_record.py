import pytest
from safetensors import safe_open

from kvloom.core import record

PAYLOAD = bytes(range(48))
HEADER = record.Header(b"k" * 32, b"p" * 32, 256, 256, 'a "model"', "tenant", 2, 3, 8)


def sealed():
    (checksum := record.checksum()).update(PAYLOAD)
    return record.seal(HEADER, checksum) + PAYLOAD


def read(raw, key=HEADER.key):
    header = record.parse(raw[:4096], key, len(raw))
    (checksum := record.checksum()).update(raw[4096:])
    record.verify(raw[:4096], checksum)
    return header


def test_a_record_reads_back_and_is_a_safetensors_file(tmp_path):
    assert read(sealed()) == HEADER
    (tmp_path / "r").write_bytes(sealed())
    with safe_open(tmp_path / "r", "np") as file:
        assert file.get_tensor("kv").tobytes() == PAYLOAD
        assert file.metadata()["key"] == HEADER.key.hex()


def test_no_flipped_bit_goes_unseen():
    good = sealed()
    for bit in range(8 * len(good)):
        bad = bytearray(good)
        bad[bit // 8] ^= 1 << bit % 8
        with pytest.raises(record.BadRecord):
            read(bytes(bad))


@pytest.mark.parametrize("length", [0, 7, 300, 4096, 4100, 5000])
def test_a_record_of_another_length_is_refused(length):
    with pytest.raises(record.BadRecord):
        read((sealed() + bytes(1000))[:length])


def test_a_record_under_another_key_is_refused():
    with pytest.raises(record.BadRecord, match="key"):
        read(sealed(), b"x" * 32)


def test_unknown_fields_are_ignored():
    newer = sealed()[:4096].replace(b'"codec"', b'"new":"x","codec"')[:4096]
    assert record.parse(newer, HEADER.key, 4096 + len(PAYLOAD)) == HEADER
