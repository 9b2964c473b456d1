"""Runs a real llama.cpp server on loopback, with its default flags and one thread."""

import os
import shlex
import subprocess
from contextlib import contextmanager

from testkit.processes import client, free_port, wait_for

NEEDS = "Set LLAMA_SERVER to llama.cpp's server and GGUF to a model. LLAMA_FLAGS replaces `-t 1`."


def is_available():
    return bool(os.environ.get("LLAMA_SERVER") and os.environ.get("GGUF"))


@contextmanager
def llama_server(*more_flags):
    if not is_available():
        raise SystemExit(NEEDS)
    port, flags = free_port(), shlex.split(os.environ.get("LLAMA_FLAGS", "-t 1"))
    command = [os.environ["LLAMA_SERVER"], "-m", os.environ["GGUF"], "--host", "127.0.0.1", "--port", str(port)]
    server = subprocess.Popen([*command, *flags, *more_flags], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: client().get(f"http://127.0.0.1:{port}/health").is_success, 300, "llama-server")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()
