"""A stand-in for the GPU: a server in OpenAI's, Anthropic's and Ollama's forms that records what it is asked.

    python -m testkit.model PORT

It has OpenAI's batch endpoints too. GET /_calls lists the chat calls.
POST /_control changes any key of `CONTROL`, `reset` empties the list, and `finish` ends the running calls' delay.
"""

import json
import re
import select
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DIMENSIONS = 384
CONTROL = {
    "delay": 0.0,
    "seconds_per_char": 0.0,
    "serial": False,
    "fail_on": None,
    "fail_status": 400,
    "fail_delay": 0.0,
    "loops_on": None,
    "by_marks": False,
    "finished_at": 0,
}
MARKED = re.compile(r"Mark-\d+")
"""With `by_marks`, each marked sentence gives one fact and one observation, and any other text gives none."""
_DELTA = re.compile(r"You are \w+ \*(new|retracted) information\*")  # A refresh that edits its page.
CALLS = []
BATCHES = []
"""The lines of answers to each file that has been uploaded. A file, its batch and its output share their number."""
CARD = ThreadPoolExecutor(1)  # First come, first served, one at a time.


def embed(text):
    vector = [0.001] * DIMENSIONS
    for word in text.lower().split():
        vector[zlib.crc32(word.encode(errors="replace")) % DIMENSIONS] += 1
    length = sum(x * x for x in vector) ** 0.5
    return [x / length for x in vector]


def arguments(tool):
    done = {"answer": "An answer.", "markdown": "## An answer\n\nText.", "answer_found": True}
    return done if tool == "done" else {"query": "anything", "reason": "asked"}


def consolidated(prompt):
    """A verdict on each new fact, in the form of Hindsight 1.2, which numbers facts, and in that of older releases."""
    numbered = re.findall(r"^\[(F\d+)\](.*)", prompt, re.MULTILINE)
    named = re.findall(r"^\[([0-9a-f-]{36})\](.*)", prompt, re.MULTILINE)
    if not CONTROL["by_marks"]:
        return {"facts": [{"fact_id": name, "kind": "momentary"} for name, _ in numbered], "creates": []}
    lasting = {"about": "user", "kind": "lasting", "existing": [], "adds": "yes"}
    return {
        "facts": [{"fact_id": name, **lasting, "new": MARKED.findall(text)[:1]} for name, text in numbered],
        "creates": [{"text": MARKED.search(text)[0], "source_fact_ids": [name]} for name, text in named],
    }


def extracted(prompt):
    if CONTROL["by_marks"]:
        return MARKED.findall(prompt)
    return [] if "nothing to say" in prompt else [" ".join(prompt.split()[-12:])]


def answer(request):
    """Unless it goes `by_marks`, one fact for each extraction, and no observation from a consolidation."""
    last = str(request["messages"][-1]["content"])
    if _DELTA.match(str(request["messages"][0]["content"])):
        return "reflect", {"operations": []}
    if "Existing observations" in last:
        return "consolidation", consolidated(last) | {"updates": [], "deletes": []}
    if step := re.search(r"Call `(\w+)` now|call exactly ONE of the declared functions", last[-500:]):
        # Hindsight 1.2 asks for a reflect's tool calls as JSON.
        return "reflect", arguments(step[1]) if step[1] else {"call": {"name": "done", "arguments": arguments("done")}}
    if "fact_type" in json.dumps(request):
        unknown = dict.fromkeys(["when", "where", "who", "why"], "N/A")
        return "extraction", {"facts": [{**unknown, "what": what, "fact_type": "world"} for what in extracted(last)]}
    return "chat", {"ok": True}


def think(kind, prompt, watched, seconds):
    """It stops if the client closes the `watched` connection."""
    tail = prompt if kind == "reflect" else prompt[-3000:]
    call = {"start": time.time(), "end": None, "kind": kind, "prompt_chars": len(prompt), "tail": tail}
    CALLS.append(call := call | {"aborted": False})
    due = call["start"] + seconds + CONTROL["seconds_per_char"] * len(prompt)
    while (left := due - time.time()) > 0 and call["start"] > CONTROL["finished_at"] and not call["aborted"]:
        call["aborted"] = bool(select.select(watched, [], [], min(left, 0.1))[0])
    call["end"] = time.time()


def tool_call(request):
    """A reflect: it calls whichever tool it is made to, and otherwise `done`."""
    forced = request["tool_choice"]["function"]["name"] if isinstance(request.get("tool_choice"), dict) else None
    offered = [tool["function"]["name"] for tool in request["tools"]]
    name = forced or ("done" if "done" in offered else offered[0])
    function = {"name": name, "arguments": json.dumps(arguments(name))}
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "call", "type": "function", "function": function}],
    }


def chat(request, watched):
    kind, content = ("reflect", None) if request.get("tools") else answer(request)
    prompt = "".join(str(message.get("content")) for message in request["messages"])
    work = kind, prompt, watched, request.get("seconds", CONTROL["delay"])
    CARD.submit(think, *work).result() if CONTROL["serial"] else think(*work)
    if CONTROL["fail_on"] and CONTROL["fail_on"] in prompt:
        time.sleep(CONTROL["fail_delay"])
        return {"error": {"message": "the model refused", "type": "error"}}, CONTROL["fail_status"]
    message = tool_call(request) if content is None else {"role": "assistant", "content": json.dumps(content)}
    choice = {"index": 0, "finish_reason": "tool_calls" if content is None else "stop", "message": message}
    usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": 20, "total_tokens": len(prompt) // 4 + 20}
    named = {"id": "stand-in", "object": "chat.completion", "created": 0, "model": "stand-in"}
    return named | {"choices": [choice], "usage": usage}, 200


def as_events(whole):
    """An answer as OpenAI streams it, in pieces."""
    (choice,) = whole["choices"]
    text, calls = choice["message"]["content"] or "", choice["message"].get("tool_calls", ())
    deltas = [{"content": text[start : start + 16]} for start in range(0, len(text), 16)]
    deltas += [{"tool_calls": [call | {"index": 0}]} for call in calls]
    pieces = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": choice["finish_reason"]}]
    named = whole | {"object": "chat.completion.chunk", "usage": None}
    events = [*(named | {"choices": [piece | {"index": 0}]} for piece in pieces), whole | {"choices": []}]
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


def as_ollama(whole):
    (choice,), usage = whole["choices"], whole["usage"]
    counts = {"prompt_eval_count": usage["prompt_tokens"], "eval_count": usage["completion_tokens"]}
    text = choice["message"]["content"] or ""
    return {"message": choice["message"] | {"content": text}, "response": text, "done": True, **counts}


def from_anthropic(request):
    """A request in OpenAI's form. Hindsight asks for JSON as the input of a tool that the model must call."""

    def text(content):
        return content if isinstance(content, str) else "".join(str(block.get("text", block)) for block in content)

    contents = [request.get("system", ""), *(message["content"] for message in request["messages"])]
    tools = [{"function": tool} for tool in request.get("tools", ())]
    forced = (request.get("tool_choice") or {}).get("name")
    is_reflect = any(tool["function"]["name"] in ("done", "recall") for tool in tools)
    choice = {"tool_choice": {"function": {"name": forced}}} if forced else {}
    return {
        "messages": [{"content": text(each)} for each in contents],
        "tools" if is_reflect else "form": tools,
    } | choice


def as_anthropic(whole, request):
    """The answer, and the events of its stream."""
    message, forced = whole["choices"][0]["message"], (request.get("tool_choice") or {}).get("name")
    call = message.get("tool_calls", [{"function": {"name": forced, "arguments": message["content"]}}])[0]["function"]
    block = {"type": "text", "text": message["content"]}
    if call["name"]:
        block = {"type": "tool_use", "id": "call", "name": call["name"], "input": json.loads(call["arguments"])}
    usage = {"input_tokens": whole["usage"]["prompt_tokens"], "output_tokens": whole["usage"]["completion_tokens"]}
    head = {"id": "stand-in", "type": "message", "role": "assistant", "stop_reason": "end_turn", "usage": usage}
    events = [{"message": head}, {"index": 0, "content_block": block}, {"type": "message_stop"}]
    return head | {"content": [block]}, "".join(f"data: {json.dumps(event)}\n\n" for event in events)


def run_batch(form):
    requests = [json.loads(line) for line in form.splitlines() if line.startswith(b'{"custom_id"')]
    answers = [{"custom_id": each["custom_id"], "response": {"body": chat(each["body"], [])[0]}} for each in requests]
    BATCHES.append(lines := "\n".join(map(json.dumps, answers)))
    return {"id": str(BATCHES.index(lines))}


def batch(number):
    size = len(BATCHES[int(number)].splitlines())
    counts = {"total": size, "completed": size, "failed": 0}
    return {"id": number, "status": "completed", "created_at": 0, "output_file_id": number, "request_counts": counts}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, value, status=200):
        self.send(json.dumps(value), "application/json", status)

    def send(self, text, media_type, status=200):
        body = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        match self.path.split("/")[1:]:
            case ["v1", "batches", number]:
                self.reply(batch(number))
            case ["v1", "files", number, "content"]:
                self.send(BATCHES[int(number)], "application/jsonl")
            case ["_calls"]:
                self.reply(CALLS)
            case [*_, "models"]:
                self.reply({"data": []})
            case _:
                self.reply({"error": "not found"}, 404)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = {} if self.path == "/v1/files" else json.loads(body)
        if self.path == "/v1/files":
            self.reply(run_batch(body))
        elif self.path == "/v1/batches":
            self.reply(batch(request["input_file_id"]))
        elif self.path == "/_control":
            if request.pop("reset", False):
                CALLS.clear()
            if request.pop("finish", False):
                CONTROL["finished_at"] = time.time()
            CONTROL.update(request)
            self.reply(CONTROL)
        elif self.path == "/api/show":
            self.reply({"template": "tools", "model_info": {}})
        elif self.path.endswith("/embeddings"):
            texts = [request["input"]] if isinstance(request["input"], str) else request["input"]
            data = [{"object": "embedding", "index": i, "embedding": embed(text)} for i, text in enumerate(texts)]
            usage = {"prompt_tokens": 1, "total_tokens": 1}
            self.reply({"object": "list", "model": "stand-in", "data": data, "usage": usage})
        else:
            self.answer_chat(request)

    def loop(self):
        """Generate until the client hangs up."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        while True:
            self.wfile.write(b'data: {"choices": [{"index": 0, "delta": {"content": "again "}}]}\n\n' * 100)

    def answer_chat(self, request):
        stream, is_ollamas = request.get("stream"), self.path.startswith("/api/")
        asked = from_anthropic(request) if self.path.endswith("/messages") else request
        asked = {"messages": [{"content": request.get("prompt")}]} | asked
        whole, status = chat(asked, [self.connection] if stream or is_ollamas else [])
        if stream and CONTROL["loops_on"] and re.search(CONTROL["loops_on"], json.dumps(request["messages"][-1])):
            self.loop()
        elif status == 200 and is_ollamas:
            self.reply(as_ollama(whole))
        elif status == 200 and self.path.endswith("/messages"):
            message, events = as_anthropic(whole, request)
            self.send(events, "text/event-stream") if stream else self.reply(message)
        elif status == 200 and stream:
            self.send(as_events(whole), "text/event-stream")
        else:
            self.reply(whole, status)


class Server(ThreadingHTTPServer):
    request_queue_size = 256  # Hindsight opens a connection for each chunk, all at once.

    def handle_error(self, *args):
        """A killed Hindsight hangs up in mid-call."""


if __name__ == "__main__":
    Server(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
