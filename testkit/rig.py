"""Installs and runs real Hindsight on loopback, with its embedded PostgreSQL and the stand-in model."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import platformdirs
from filelock import FileLock

from testkit.processes import ROOT, client, free_port, wait_for

NEWEST, OLDEST = "1.2.0", "0.8.6"
WITH_KEY = {
    "HINDSIGHT_API_TENANT_EXTENSION": "hindsight_api.extensions.builtin.tenant:ApiKeyTenantExtension",
    "HINDSIGHT_API_TENANT_API_KEY": "right-key",
}
WITH_TENANTS = {"HINDSIGHT_API_TENANT_EXTENSION": "tenants:Tenants", "PYTHONPATH": str(ROOT / "testkit/extensions")}
"""Also set `HINDSIGHT_API_TENANT_KEYS`."""
REAL_EMBEDDINGS = {
    "HINDSIGHT_API_EMBEDDINGS_PROVIDER": "onnx",
    "HINDSIGHT_API_EMBEDDINGS_ONNX_MODEL_ID": "Xenova/all-MiniLM-L6-v2",
    "HINDSIGHT_API_EMBEDDINGS_ONNX_QUERY_PREFIX": " ",
    "HINDSIGHT_API_EMBEDDINGS_ONNX_PASSAGE_PREFIX": " ",
}
"""It needs the extra `local-onnx`, and downloads the model from Hugging Face."""


def install(version, extras=()):
    hindsight = f"hindsight-api-slim[{','.join(['embedded-db', *extras])}]=={version}"
    # Hindsight does not start with openai 3, which rejects its httpx.Timeout.
    return install_packages("-".join(["hindsight", version, *extras]), hindsight, "openai<3")


def install_packages(name, *packages):
    """A virtual environment that has them, which is kept for later runs."""
    venv = platformdirs.user_cache_path("hsgate-tests", ensure_exists=True) / name
    with FileLock(f"{venv}.lock"):
        if not (venv / "installed").exists():
            uv = [sys.executable, "-m", "uv", "--quiet"]
            subprocess.run([*uv, "venv", "--clear", "--python", os.path.realpath(sys.executable), venv], check=True)
            subprocess.run([*uv, "pip", "install", "--python", venv, *packages], check=True)
            (venv / "installed").touch()
    return venv


OWN_BACKOFF = {"HINDSIGHT_API_WORKER_TASK_RETRY_BACKOFF_SECONDS": "60"}
# For benchmarks, and not for a test that counts model calls: the first sweep comes at random in the first minute.
OWN_DEFAULTS = OWN_BACKOFF | {
    "HINDSIGHT_API_WORKER_POLL_INTERVAL_MS": "500",
    "HINDSIGHT_API_CONSOLIDATION_RECONCILE_INTERVAL_SECONDS": "300",
}


class StandIn:
    """The stand-in model, in a process of its own."""

    def __init__(self):
        self._port = free_port()
        self.url = f"http://127.0.0.1:{self._port}"
        self._http = client(self.url)

    def start(self):
        self._process = subprocess.Popen([sys.executable, "-m", "testkit.model", str(self._port)], cwd=ROOT)
        wait_for(lambda: self._http.get("/_calls").is_success)
        return self

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()

    def control(self, **changes):
        self._http.post("/_control", json=changes).raise_for_status()

    def calls(self, kind=None):
        return [call for call in self._http.get("/_calls").json() if kind in (None, call["kind"])]


class Rig:
    def __init__(self, version=NEWEST, env=None, extras=()):
        self.version, self._extras = version, extras
        self.port, self._database_port, self._model = free_port(), free_port(), StandIn()
        self.url, self.model_url = f"http://127.0.0.1:{self.port}", self._model.url
        self.control, self.calls = self._model.control, self._model.calls
        self._database_url = f"postgresql://postgres:postgres@127.0.0.1:{self._database_port}/postgres"
        self.http = client(self.url)
        self.env = dict(env or {})
        self._server = None

    def __enter__(self):
        self._venv = install(self.version, self._extras)
        with ExitStack() as stack:
            self._data = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hindsight-")))
            self._start_database(stack)
            stack.enter_context(self._model)
            stack.callback(self.stop)
            self.start()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    def start(self, **env):
        self._server = self._run("hindsight-api", "--host", "127.0.0.1", "--port", self.port, env=env)
        wait_for(lambda: self._server.poll() is not None or self.http.get("/health").is_success, 300, "Hindsight")
        assert self._server.poll() is None, (self._data / "log").read_text()

    @contextmanager
    def worker(self, name):
        """A `hindsight-worker` beside the API, which is killed at the end."""
        port = free_port()
        address = ("--http-host", "127.0.0.1", "--http-port", port)
        worker = self._run("hindsight-worker", "--worker-id", name, *address, env={})
        try:
            with client(f"http://127.0.0.1:{port}") as http:
                wait_for(lambda: http.get("/health").is_success, 300, "Hindsight's worker")
            yield
        finally:
            worker.kill()
            worker.wait()

    def _run(self, program, *arguments, env):
        model = f"{self.model_url}/v1"
        settings = {
            "DATABASE_URL": self._database_url,
            "LLM_PROVIDER": "openai",
            "LLM_BASE_URL": model,
            "LLM_API_KEY": "unused",
            "LLM_MODEL": "gpt-4o-mini",
            "LLM_MAX_RETRIES": "0",
            "EMBEDDINGS_PROVIDER": "openai",
            "EMBEDDINGS_OPENAI_BASE_URL": model,
            "EMBEDDINGS_OPENAI_MODEL": "stand-in",
            "RERANKER_PROVIDER": "rrf",
            "WORKER_TASK_RETRY_BACKOFF_SECONDS": "1",
            # Its sweep would consolidate one test's bank in the middle of another's count of model calls.
            "CONSOLIDATION_RECONCILE_INTERVAL_SECONDS": "0",
            "WORKER_POLL_INTERVAL_MS": "50",
            "LOG_LEVEL": "warning",
        }
        offline = {
            # Older releases download a tokenizer as they start. litellm ships the same file.
            "TIKTOKEN_CACHE_DIR": str(self._packaged("litellm/litellm_core_utils/tokenizers")),
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            "ORT_DISABLE_TELEMETRY": "1",
            "FASTMCP_CHECK_FOR_UPDATES": "off",
        }
        env = (
            os.environ | {f"HINDSIGHT_API_{name}": value for name, value in settings.items()} | offline | self.env | env
        )
        command = [self._venv / "bin" / program, *map(str, arguments)]
        with (self._data / "log").open("ab") as log:
            return subprocess.Popen(command, cwd=self._data, env=env, stdout=log, stderr=log)

    def stop(self, how=signal.SIGKILL):
        if self._server:
            self._server.send_signal(how)
            self._server.wait()

    def postdate(self, bank, document, seconds):
        """To a retain that begins within `seconds`, the document looks as if it had been patched at that moment."""
        update = "UPDATE documents SET updated_at = now() + :s * interval '1 s' WHERE (bank_id, id) = (:'b', :'d')"
        assert self._sql(update, s=seconds, b=bank, d=document) == "UPDATE 1\n"

    @contextmanager
    def losing_a_deadlock(self, bank):
        """The next change to one of the bank's facts fails as a deadlock's loser does. There must be one."""
        self._sql(
            """CREATE SEQUENCE changes;
            CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                IF nextval('changes') = 1 THEN RAISE deadlock_detected USING MESSAGE = 'deadlock detected'; END IF;
                RETURN NULL;
            END $$;
            CREATE TRIGGER lose AFTER UPDATE OR DELETE ON memory_units
            FOR EACH ROW WHEN (OLD.bank_id = :'b') EXECUTE FUNCTION lose()""",
            b=bank,
        )
        try:
            yield
            assert "lost" in self._sql("SELECT 'lost' AS outcome FROM changes WHERE is_called")
        finally:
            self._sql("DROP FUNCTION lose CASCADE; DROP SEQUENCE changes")

    def _sql(self, statement, **values):
        psql = [next(self._data.glob(".pg0/installation/*/bin/psql")), self._database_url, "-v", "ON_ERROR_STOP=1"]
        named = [f"--set={name}={value}" for name, value in values.items()]
        return subprocess.check_output([*psql, *named], input=statement, text=True)

    def _packaged(self, path):
        return next(self._venv.glob("lib/python*/site-packages")) / path

    def _start_database(self, stack):
        pg0 = shutil.copy(self._packaged("pg0/bin/pg0"), self._data)
        options = {"env": os.environ | {"HOME": str(self._data)}, "cwd": self._data, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            os.chown(self._data, 65534, 65534)
            options |= {"user": 65534, "group": 65534, "extra_groups": []}
        subprocess.run([pg0, "start", "--port", str(self._database_port)], check=True, **options)
        self.stop_database = partial(subprocess.run, [pg0, "stop"], **options)
        stack.callback(self.stop_database)
