"""Reading traces: several files, agents' conversations, and logs of text."""

import json

import pytest

from kvloom.cli.simulate.formats import read_trace


class ByteTokenizer:
    def encode(self, text, **_):
        return list(text.encode())


def write(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def turn(time, ids, **fields):
    return {"t": time, "in": 64 * len(ids) + 5, "out": 9, "hash_ids": list(ids), **fields}


def conversation(*requests, **fields):
    return {"block_size": 64, "hash_id_scope": "local", "requests": list(requests), **fields}


def shared_entries(first, second):
    return len(set(first.keys) & set(second.keys))


def test_a_conversations_blocks_become_whole_chunks(tmp_path):
    path = write(tmp_path / "a.json", conversation(turn(0, range(9)), turn(7, [*range(7), 20, 21, 22, 23, 24])))
    first, second = read_trace(path).requests
    assert (first.num_tokens, first.entry_tokens, second.entry_tokens) == (581, [256] * 2, [256] * 3)
    assert shared_entries(first, second) == 1
    assert shared_entries(*read_trace(path, chunk_size=64).requests) == 7


@pytest.mark.parametrize(
    ("first_fields", "second_fields", "num_shared"),
    [
        ({}, {}, 0),
        ({"hash_id_scope": "global"}, {"hash_id_scope": "Global"}, 8),
        ({"tool_tokens": 130, "system_tokens": 200}, {"tool_tokens": 130, "system_tokens": 200}, 5),
        ({"tool_tokens": 130, "system_tokens": 200}, {"tool_tokens": 130, "system_tokens": 201}, 2),
        ({"tool_tokens": 130, "system_tokens": 200}, {"tool_tokens": 131, "system_tokens": 200}, 0),
    ],
)
def test_conversations_share_only_what_they_say_is_the_same(tmp_path, first_fields, second_fields, num_shared):
    write(tmp_path / "a.json", conversation(turn(0, range(8)), **first_fields))
    write(tmp_path / "b.json", conversation(turn(0, range(8)), **second_fields))
    assert shared_entries(*read_trace(tmp_path, chunk_size=64).requests) == num_shared


def test_two_models_share_nothing(tmp_path):
    turns = [turn(time, range(4), model=model) for time, model in enumerate("aab")]
    first, same_model, other_model = read_trace(write(tmp_path / "a.json", conversation(*turns))).requests
    assert (shared_entries(first, same_model), shared_entries(first, other_model)) == (1, 0)


@pytest.mark.parametrize("times", [(0, 5), (10, 15)], ids=["from the subagent's start", "from the conversation's"])
def test_a_subagents_requests_take_their_place_in_time_as_a_session_of_their_own(tmp_path, times):
    subagent = {"t": 10, "type": "subagent", "requests": [turn(time, [9]) for time in times]}
    trace = read_trace(write(tmp_path / "a.json", conversation(turn(0, [1]), subagent, turn(12, [1, 2]))))
    assert [(request.time, request.session) for request in trace.requests] == [
        (0, "1"),
        (10, "1/2"),
        (12, "1"),
        (15, "1/2"),
    ]


def test_a_conversation_starts_when_one_of_those_that_run_at_once_has_ended(tmp_path):
    path = write(tmp_path / "all.jsonl", *(conversation(turn(0, [1]), turn(end, [1])) for end in (50, 20, 5)))

    def timeline(num_sessions):
        return [(request.time, request.session) for request in read_trace(path, num_sessions=num_sessions).requests]

    assert timeline(2) == [(0, "1"), (0, "2"), (20, "2"), (20, "3"), (25, "3"), (50, "1")]
    assert timeline(3) == [(0, "1"), (0, "2"), (0, "3"), (5, "3"), (20, "2"), (50, "1")]


def test_an_indented_conversation_reads_like_one_on_a_line(tmp_path):
    value = conversation(turn(0, range(4)), turn(3, range(8)))
    indented = tmp_path / "indented.json"
    indented.write_bytes(json.dumps(value, indent=2).replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_trace(indented) == read_trace(write(tmp_path / "a.json", value))


@pytest.mark.parametrize(
    "timestamps",
    [[unit * (1_800_000_000 + seconds) for seconds in (0, 2, 60)] for unit in (1, 10**3, 10**6, 10**9)]
    + [["5", "7.0", 65], ["2027-01-15T08:00:00Z", "2027-01-15 08:00:02", "2027-01-15T09:01:00+01:00"]],
)
def test_logs_of_text_are_merged_by_time_in_any_unit(tmp_path, timestamps):
    texts = ["a" * 256, "b" * 256, "a" * 600]
    rows = [
        {"input": text, "output": "ok", "timestamp": timestamp, "session_id": text[0]}
        for text, timestamp in zip(texts, timestamps, strict=True)
    ]
    files = [write(tmp_path / "a.jsonl", rows[2], rows[0]), write(tmp_path / "b.JSONL", rows[1])]
    (tmp_path / "README.md").write_text("Not a trace.")
    (tmp_path / "._a.jsonl").write_bytes(b"\0\5\26\7")

    trace = read_trace(tmp_path, ByteTokenizer())
    assert [(request.time, request.session) for request in trace.requests] == [(0, "a"), (2, "b"), (60, "a")]
    assert [shared_entries(request, trace.requests[2]) for request in trace.requests] == [1, 0, 2]
    assert read_trace([*files, tmp_path], ByteTokenizer()) == trace


def test_a_list_of_objects_reads_like_its_lines(tmp_path):
    rows = [{"input": [1, 2, 3], "timestamp": 9}, {"input": [1, 2], "timestamp": 4}]
    assert read_trace(write(tmp_path / "a.json", rows)) == read_trace(write(tmp_path / "b.jsonl", *rows))
    with pytest.raises(ValueError, match="item 3: a request needs"):
        read_trace(write(tmp_path / "a.json", [*rows, {}]))


def test_requests_keep_their_order_unless_all_have_a_time(tmp_path):
    trace = read_trace(write(tmp_path / "a.jsonl", {"input": [1, 2, 3], "timestamp": 9}, {"input": [1, 2]}))
    assert [(request.num_tokens, request.time) for request in trace.requests] == [(3, None), (2, None)]
    assert "no timestamp on 1 of 2 requests" in trace.order_note


def test_only_several_files_need_a_word_about_having_no_times(tmp_path):
    assert read_trace(write(tmp_path / "a.jsonl", [1, 2])).order_note is None
    write(tmp_path / "b.jsonl", [1, 2])
    assert "no timestamp on 2 of 2 requests" in read_trace(tmp_path).order_note


def test_a_quoted_number_is_never_taken_for_a_date(tmp_path):
    rows = [{"input": [1, 2], "timestamp": text} for text in ("1701121300123.0", "1701121302123.0")]
    assert [request.time for request in read_trace(write(tmp_path / "a.jsonl", *rows)).requests] == [0, 2]


def test_sessions_that_were_logged_one_after_another_can_run_side_by_side(tmp_path):
    times = [(900, "b"), (905, "b"), (100, "a"), (110, "a"), (2000, "c")]
    path = write(tmp_path / "a.jsonl", *({"input": [1, 2], "timestamp": t, "session_id": name} for t, name in times))
    trace = read_trace(path, num_sessions=2)
    timeline = [(request.time, request.session) for request in trace.requests]
    assert timeline == [(0, "a"), (0, "b"), (5, "b"), (5, "c"), (10, "a")]
    assert "2 of 3 sessions" in trace.order_note
    assert [request.session for request in read_trace(path).requests] == list("aabbc")


@pytest.mark.parametrize(
    ("output", "num_stored", "num_repeated"),
    [
        ("b" * 500, 2, 2),
        ([ord("b")] * 500, 2, 2),
        ({"role": "assistant", "content": "b" * 500}, 2, 2),
        ({"content": None, "tool_calls": ["b" * 500]}, 2, 0),
        ("c" * 500, 2, 0),
        ("", 0, 0),
        (None, 0, 0),
    ],
)
def test_an_output_continues_its_prompts_chain(tmp_path, output, num_stored, num_repeated):
    rows = [{"input": "a" * 300, "output": output}, {"input": "a" * 300 + "b" * 800}]
    first, second = read_trace(write(tmp_path / "a.jsonl", *rows), ByteTokenizer()).requests
    assert (first.num_tokens, first.keys) == (300, second.keys[:1])
    assert (len(first.answer_entries), len(first.answer_entries.keys() & second.keys)) == (num_stored, num_repeated)


@pytest.mark.parametrize(
    ("row", "options", "cause"),
    [
        (conversation(turn(0, [1]), {"t": 1, "hash_ids": [1]}), {}, "line 1: request 2: 'in' is missing"),
        (conversation({"t": 1, "requests": [turn(-1, [1])]}), {}, "request 1: request 1: bad value -1 for 't'"),
        (conversation(turn(0, range(9)), block_size=128), {}, "9 hash_ids are too many"),
        (conversation(turn(0, [1])), {"chunk_size": 100}, "a multiple of that"),
        (conversation(turn(0, [1]), hash_id_scope="file"), {}, "'hash_id_scope'"),
        (conversation(), {}, "no request with any tokens"),
        ({"input": "text"}, {}, "needs a tokenizer"),
        ({"input": [1, 2], "timestamp": "01/02/2027"}, {}, "a date such as"),
        ({"input": [1, 2], "output": "text"}, {}, "needs a tokenizer"),
        ({"input": [1, 2], "output": 56}, {}, "bad value 56 for 'output'"),
        ({"input": [1, 2]}, {"num_sessions": 2}, "--sessions is for"),
    ],
)
def test_a_bad_trace_is_refused_with_its_cause(tmp_path, row, options, cause):
    with pytest.raises(ValueError, match=cause):
        read_trace(write(tmp_path / "a.json", row), **options)


def test_a_folder_must_have_traces_of_one_format(tmp_path):
    with pytest.raises(ValueError, match="has no file that ends in"):
        read_trace(tmp_path)
    write(tmp_path / "a.json", conversation(turn(0, [1])))
    write(tmp_path / "b.jsonl", [1, 2])
    with pytest.raises(ValueError, match=r"b\.jsonl, line 1: it is in the format 'tokens'"):
        read_trace(tmp_path)
