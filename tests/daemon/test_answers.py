"""A long answer is sent in pieces, which make up the same bytes as one encoding would."""

import msgspec
import pytest

from kvloom.core import protocol
from kvloom.daemon import answers

LONG_LIST = msgspec.Raw(msgspec.json.encode([*range(200_000)]))
RESULTS = [None, {}, {"a": msgspec.Raw(b"[]")}, {"a": LONG_LIST}, {"a": 1, 'b"': LONG_LIST, "c": {"d": "e"}}]


@pytest.mark.parametrize("result", RESULTS)
def test_the_pieces_are_short_and_make_up_the_answers_frame(result):
    pieces = answers.frame_answer(7, result)
    assert b"".join(pieces) == protocol.frame(protocol.Answer(7, msgspec.json.encode(result)))
    assert max(map(len, pieces)) <= answers.PIECE_BYTES < len(LONG_LIST)


def test_an_answer_over_the_limit_of_a_frame_is_refused(monkeypatch):
    monkeypatch.setattr(protocol, "MAX_FRAME_BYTES", len(LONG_LIST))
    with pytest.raises(protocol.BadFrame, match="over the limit"):
        answers.frame_answer(7, {"a": LONG_LIST})
