"""A stream is put together into the answer that the server would have given."""

import json

import pytest

from hsgate.hindsight.jobs import ModelJob
from hsgate.model_proxy.paths import read_path
from hsgate.model_proxy.streams import Assembly, Form, Tokens, as_stream, tokens_of


def events(*values):
    return "".join(f"data: {json.dumps(value, ensure_ascii=False)}\r\n\r\n" for value in values).encode()


def delta(finish_reason=None, **fields):
    choice = {"index": 0, "delta": fields, "finish_reason": finish_reason}
    return {"id": "c", "object": "chat.completion.chunk", "choices": [choice]}


def assembled(form, stream, step):
    assembly = Assembly(form)
    for start in range(0, len(stream), step):
        assembly.feed(stream[start : start + step])
    return assembly.result()


def part(index, arguments, **named):
    function = {"arguments": arguments} | ({"name": named["id"]} if named else {})
    return {"index": index, "function": function, **named}


@pytest.mark.parametrize("step", [1, 7, 10_000])
def test_content_reasoning_tool_calls_and_usage(step):
    usage = {"prompt_tokens": 9, "completion_tokens": 4, "prompt_tokens_details": {"cached_tokens": 6}}
    stream = b": keep-alive\n\n" + events(
        delta(role="assistant", content=None) | {"prompt_progress": {"processed": 1}},
        delta(reasoning_content="I th"),
        delta(reasoning_content="ink", content="é\u2028"),
        delta(role="assistant", content="你好"),
        delta(tool_calls=[part(0, '{"a"', id="f"), part(1, "", id="g")]),
        delta(tool_calls=[part(1, "{}"), part(0, ": 1}")]),
        delta(tool_calls=[part(0, "{}", id="h")]),
        delta("tool_calls"),
        {"choices": [], "usage": usage},
    )
    status, answer = assembled(Form.OPENAI, stream + b"data: [DONE]\n\n", step)
    arguments = {"f": '{"a": 1}', "g": "{}", "h": "{}"}
    calls = [{"id": name, "function": {"name": name, "arguments": text}} for name, text in arguments.items()]
    message = {"role": "assistant", "content": "é\u2028你好", "reasoning_content": "I think", "tool_calls": calls}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
    assert (status, answer) == (200, {"id": "c", "object": "chat.completion", "choices": [choice], "usage": usage})
    assert tokens_of(json.dumps(answer).encode()) == Tokens(9, 3, 6, generated=4, thinking=0, reached_limit=False)


def test_anthropics_form():
    stream = events(
        {"type": "message_start", "message": {"id": "m", "stop_reason": None, "usage": {"input_tokens": 5}}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"index": 0, "delta": {"type": "text_delta", "text": text}} for text in "ab"),
        {"type": "content_block_stop", "index": 0},
        {"index": 1, "content_block": {"type": "tool_use", "name": "f", "input": {}}},
        *({"index": 1, "delta": {"type": "input_json_delta", "partial_json": text}} for text in ('{"n"', ": 1}")),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 2}},
    )
    assert assembled(Form.ANTHROPIC, stream, 5) is None
    _, answer = assembled(Form.ANTHROPIC, stream + events({"type": "message_stop"}), 5)
    assert answer["content"] == [{"type": "text", "text": "ab"}, {"type": "tool_use", "name": "f", "input": {"n": 1}}]
    assert (answer["stop_reason"], tokens_of(json.dumps(answer).encode())) == ("tool_use", Tokens(5, 0, 0, 2, 0, False))


def test_a_stream_that_says_it_is_done_needs_no_finish_reason():
    status, answer = assembled(Form.OPENAI, events(delta(content="whole")) + b"data: [DONE]\n\n", 3)
    assert (status, answer["choices"][0]["message"]["content"]) == (200, "whole")


OLD_VLLM_ERROR = {"object": "error", "message": "too long", "code": 400}


@pytest.mark.parametrize(
    ("form", "stream", "expected"),
    [
        (Form.OPENAI, events(delta(content="half")), None),
        (Form.OPENAI, b"data: [DONE]\n\n", None),
        (Form.OPENAI, events(delta(content="a"), {"error": {"code": 400}}), (400, {"error": {"code": 400}})),
        (Form.OPENAI, events({"error": {"code": "busy"}}), (500, {"error": {"code": "busy"}})),
        (Form.OPENAI, b'error: {"code": 503}\n\n', (503, {"error": {"code": 503}})),
        (Form.OPENAI, events(OLD_VLLM_ERROR), (400, {"error": OLD_VLLM_ERROR})),
        (Form.ANTHROPIC, events({"type": "error", "error": "out of memory"}), (500, {"error": "out of memory"})),
    ],
)
def test_an_error_stays_one_and_half_an_answer_is_none(form, stream, expected):
    assert assembled(form, stream, 3) == expected


@pytest.mark.parametrize(
    ("uri", "body"),
    [
        (b"/v1/responses", {"input": "x"}),
        (b"/v1/chat/completions", {"stream": True}),
        (b"/v1/chat/completions", {}),
        (b"/api/chat", {"stream": False}),
    ],
)
def test_any_other_request_goes_as_it_is(uri, body):
    assert as_stream(uri, body, with_progress=True) is None


@pytest.mark.parametrize(
    ("request_line", "uri", "job", "uses_gpu"),
    [
        ("POST /v1/chat/completions?a=b", None, None, True),
        ("POST /upstream/qwen/completion", None, None, True),
        ("POST /v1/images/generations", None, None, True),
        ("POST /v1/embeddings", None, None, True),
        ("POST /not/invented/yet", None, None, True),
        ("GET /v1/stream/a-conversation", None, None, True),
        ("POST /retained/v1/chat/completions", None, None, True),
        ("POST /v1/messages/count_tokens", None, None, False),
        ("POST /api/pull", None, None, False),
        ("GET /api/tags", None, None, False),
        ("GET /bundle.js", None, None, False),
        ("OPTIONS /v1/chat/completions", None, None, False),
        ("POST /hindsight/v1/embeddings", "/v1/embeddings", None, False),
        ("POST /hindsight/v1/v1/messages", "/v1/messages", None, True),
        ("POST /hindsight/v1/api/chat", "/api/chat", None, True),
        ("POST /background/v1/embeddings", "/v1/embeddings", ModelJob.BACKGROUND, True),
        ("POST /retain/api/chat", "/api/chat", ModelJob.RETAIN, True),
        ("GET /refresh/v1/models", "/v1/models", ModelJob.REFRESH, False),
    ],
)
def test_whose_a_request_is(request_line, uri, job, uses_gpu):
    method, target = request_line.split()
    path = read_path(method.encode(), target.encode())
    assert (path.uri.decode(), path.job, path.uses_gpu) == (uri or target, job, uses_gpu)


@pytest.mark.parametrize(
    "answer",
    [
        {"usage": {"completion_tokens": 40, "completion_tokens_details": {"reasoning_tokens": 30}}},
        {"usage": {"completion_tokens": 40}, "choices": [{"message": {"reasoning_content": "abc", "content": "d"}}]},
        {"usage": {"completion_tokens": 40}, "choices": [{"message": {"content": f"{'a' * 30}</think>ok"}}]},
        {"usage": {"output_tokens": 40}, "content": [{"thinking": "abc"}, {"text": "d"}]},
        {"eval_count": 40, "message": {"thinking": "abc", "content": "d"}},
    ],
)
def test_thinking_is_counted_in_each_servers_form(answer):
    assert tokens_of(json.dumps(answer).encode()).thinking == 30
