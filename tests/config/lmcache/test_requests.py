"""LMCache's per-request options."""

import pytest

from kvloom.config.lmcache.request_options import translate_request_options


def test_each_field_gets_kvlooms_name_and_others_pass():
    params = {"lmcache.tag.user": "a", "lmcache.skip_save": True, "lmcache.ttl": 60, "max_offload_tokens": 5}
    translated = translate_request_options(
        params | {"lmcache.hint.engine_computed_tokens": 3, "do_remote_decode": True}
    )
    expected = {"kvloom.tag.user": "a", "kvloom.skip_save": True, "kvloom.ttl": 60, "kvloom.max_offload_tokens": 5}
    assert translated == expected | {"do_remote_decode": True, "max_offload_tokens": 5}


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"lmcache.skip_sav": True}, "did you mean 'lmcache.skip_save'"),
        ({"lmcache.token_drop": 1}, "never compacted"),
        ({"lmcache.tag.user": "a", "kvloom.tag.user": "b"}, "contradicts"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_named(params, cause):
    with pytest.raises(ValueError, match=cause):
        translate_request_options(params)
