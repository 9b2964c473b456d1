"""Real model servers on loopback, with one thread and otherwise their defaults. The environment gives their paths.

LLAMA_SERVER, GGUF          llama.cpp's server, and a plain model. LLAMA_FLAGS replaces `-t 1`.
GGUF_HYBRID, GGUF_WINDOW    A hybrid model, and one with a sliding window.
OLLAMA                      Ollama, or several releases with `:` between them. It serves GGUF.
VLLM, VLLM_MODEL            vLLM, and a model's folder. VLLM_FLAGS are added.
"""

import hashlib
import os
import re
import shlex
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from testkit.processes import client, free_port, wait_for

MODEL = "m"


class ModelServer:
    """It counts what it has evaluated by its own log or metrics."""

    context, most_checkpoints, is_hybrid = 16384, 0, False

    def __enter__(self):
        self._folder, self.port = TemporaryDirectory(), free_port()
        self._home, self.url = Path(self._folder.name), f"http://127.0.0.1:{self.port}"
        self.http = client(self.url, timeout=600)
        self._start()
        return self

    def __exit__(self, *error):
        self._stop()
        self._folder.cleanup()

    def restart(self, context):
        self._stop()
        self.context = context
        self._start()

    def _start(self):
        command, env = self._command()
        with (self._home / "log").open("ab") as log:
            self._process = subprocess.Popen(command, env=os.environ | env, stdout=log, stderr=log)
        wait_for(lambda: self._process.poll() is not None or self.http.get("/v1/models").is_success, 600, command[0])
        assert self._process.poll() is None, (self._home / "log").read_text()

    def _stop(self):
        self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        self._process.kill()  # llama.cpp may hang in its stop if calls are open.
        self._process.wait()

    def _numbers_in_log(self, pattern):
        return [int(each) for each in re.findall(pattern, (self._home / "log").read_text(errors="replace"))]

    def _metric(self, pattern):
        return float(re.search(rf"^{pattern} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)[1])


class LlamaCpp(ModelServer):
    def __init__(self, *flags, model="GGUF", context=None, counts_checkpoints=False):
        self.is_hybrid, self.context = model != "GGUF", context
        self._flags = ["-m", os.environ[model], *flags, *shlex.split(os.environ.get("LLAMA_FLAGS", "-t 1"))]
        self._flags += ["--chat-template", "chatml"] * self.is_hybrid + ["-lv", "4"] * counts_checkpoints

    def _command(self):
        address = ["--host", "127.0.0.1", "--port", str(self.port), "--metrics"]
        return [os.environ["LLAMA_SERVER"], *address, *self._flags, *["-c", str(self.context)] * bool(self.context)], {}

    @property
    def evaluated(self):
        return self._metric("llamacpp:prompt_tokens_total")

    @property
    def most_checkpoints(self):
        return max(self._numbers_in_log(r"created context checkpoint (\d+) of"), default=0)


class Ollama(ModelServer):
    def __init__(self, path, context=16384):
        self._path, self.context = path, context

    def _command(self):
        env = {"HOST": f"127.0.0.1:{self.port}", "CONTEXT_LENGTH": self.context, "NO_CLOUD": 1, "DEBUG": 1}
        env = {f"OLLAMA_{name}": str(value) for name, value in (env | {"MODELS": self._home / "models"}).items()}
        return [self._path, "serve"], env | {"HOME": str(self._home)}

    def __enter__(self):
        super().__enter__()
        weights = Path(os.environ["GGUF"]).read_bytes()
        digest = f"sha256:{hashlib.sha256(weights).hexdigest()}"
        self.http.post(f"/api/blobs/{digest}", content=weights).raise_for_status()
        model = {"model": MODEL, "files": {"m.gguf": digest}, "parameters": {"num_thread": 1}, "stream": False}
        self.http.post("/api/create", json=model).raise_for_status()
        return self

    @property
    def evaluated(self):
        """From 0.30 it logs llama.cpp's own line."""
        return sum(self._numbers_in_log(r"(?:prompt eval time = .* ms / +|loading cache slot.* remaining=)(\d+)"))


class Vllm(ModelServer):
    def __init__(self, context=8192):
        self.context = context

    def _command(self):
        flags = ["--host", "127.0.0.1", "--port", str(self.port), "--served-model-name", MODEL]
        flags += ["--max-model-len", str(self.context), *shlex.split(os.environ.get("VLLM_FLAGS", ""))]
        return [os.environ["VLLM"], "serve", os.environ["VLLM_MODEL"], *flags], {"VLLM_NO_USAGE_STATS": "1"}

    @property
    def evaluated(self):
        return self._metric(r'vllm:prompt_tokens_by_source_total\{.*source="local_compute"\}')


def available():
    """A function that makes each server that the environment names."""
    env, found = os.environ, {}
    for name, model in {"plain": "GGUF", "hybrid": "GGUF_HYBRID", "window": "GGUF_WINDOW"}.items():
        if env.get("LLAMA_SERVER") and env.get(model):
            found[f"llama.cpp-{name}"] = partial(LlamaCpp, model=model)
    for path in filter(None, env.get("OLLAMA", "").split(":")):
        found[f"ollama-{Path(path).parent.name}"] = partial(Ollama, path)
    return found | ({"vllm": Vllm} if env.get("VLLM") else {})


def llama_server(*flags):
    if "llama.cpp-plain" not in available():
        raise SystemExit("Set LLAMA_SERVER to llama.cpp's server and GGUF to a model. LLAMA_FLAGS replaces `-t 1`.")
    return LlamaCpp(*flags)
