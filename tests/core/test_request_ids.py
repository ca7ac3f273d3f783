"""Finding vLLM's engine requests by the id in an API reply."""

import pytest

from kvloom.core.request_ids import find_engine_requests

ENGINE_IDS = [
    "chatcmpl-job-0a1b2c3d",
    "chatcmpl-job-1-12345678",
    "0_cmpl-x-0-aaaaaaaa",
    "1_cmpl-x-0-aaaaaaaa",
    "cmpl-y-10-bbbbbbbb",
    "cmpl-y-2-cccccccc",
    "resp_z_0-dddddddd",
    "again-eeeeeeee",
    "again-ffffffff",
    "7",
]


@pytest.mark.parametrize(
    ("request_id", "positions"),
    [
        ("chatcmpl-job", [0]),
        ("chatcmpl-job-1", [1]),
        ("cmpl-x", [2]),
        ("1_cmpl-x-0-aaaaaaaa", [3]),
        ("cmpl-y", [5, 4]),
        ("resp_z", [6]),
        ("again", [8]),
        ("7", [9]),
        ("chatcmpl", []),
        (".*", []),
    ],
)
def test_an_id_finds_its_own_request_and_no_other(request_id, positions):
    assert find_engine_requests(request_id, ENGINE_IDS) == positions
