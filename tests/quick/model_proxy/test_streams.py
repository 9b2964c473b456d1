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
    assert tokens_of(json.dumps(answer).encode()) == Tokens(evaluated=3, cached=6, generated=4)


def test_ollamas_form():
    lines = [
        {"model": "m", "message": {"role": "assistant", "content": "", "thinking": "hm"}, "done": False},
        {"message": {"role": "assistant", "content": "a", "tool_calls": [{"function": {"arguments": {"n": 1}}}]}},
        {"message": {"role": "assistant", "content": "b", "tool_calls": [{"function": {"arguments": {"n": 2}}}]}},
        {"message": {"content": ""}, "done": True, "done_reason": "length", "prompt_eval_count": 5, "eval_count": 2},
    ]
    stream = "\n".join(map(json.dumps, lines)).encode()
    calls = [{"function": {"arguments": {"n": n}}} for n in (1, 2)]
    message = {"role": "assistant", "content": "ab", "thinking": "hm", "tool_calls": calls}
    assert assembled(Form.OLLAMA, stream, 5) == (200, lines[-1] | {"model": "m", "message": message})
    assert assembled(Form.OLLAMA, stream[:-1], 5) is None


@pytest.mark.parametrize(
    ("form", "stream", "expected"),
    [
        (Form.OPENAI, events(delta(content="half")), None),
        (Form.OPENAI, b"data: [DONE]\n\n", None),
        (Form.OPENAI, events(delta(content="a"), {"error": {"code": 400}}), (400, {"error": {"code": 400}})),
        (Form.OPENAI, events({"error": {"code": "busy"}}), (500, {"error": {"code": "busy"}})),
        (Form.OPENAI, b'error: {"code": 503}\n\n', (503, {"error": {"code": 503}})),
        (Form.OLLAMA, b'{"error": "out of memory"}\n', (500, {"error": "out of memory"})),
    ],
)
def test_an_error_stays_one_and_half_an_answer_is_none(form, stream, expected):
    assert assembled(form, stream, 3) == expected


@pytest.mark.parametrize(
    ("uri", "body"),
    [
        (b"/v1/responses", b'{"input": "x"}'),
        (b"/v1/chat/completions", b'{"stream": true}'),
        (b"/v1/chat/completions", b"[not json"),
        (b"/api/chat", b'{"messages": []}'),
    ],
)
def test_any_other_request_goes_as_it_is(uri, body):
    assert as_stream(uri, body, with_progress=True) is None


@pytest.mark.parametrize(
    ("request_line", "job", "generates"),
    [
        ("POST /v1/chat/completions?a=b", None, True),
        ("POST /api/generate", None, True),
        ("POST /upstream/qwen/completion", None, True),
        ("POST /v1/messages", None, True),
        ("POST /v1/messages/count_tokens", None, False),
        ("POST /v1/embeddings", None, False),
        ("OPTIONS /v1/chat/completions", None, False),
        ("POST /retained/v1/chat/completions", None, True),
        ("POST /retain/api/chat", ModelJob.RETAIN, True),
        ("GET /refresh/v1/models", ModelJob.REFRESH, False),
    ],
)
def test_whose_a_request_is(request_line, job, generates):
    path = read_path(*request_line.encode().split())
    assert (path.job, path.generates) == (job, generates)
