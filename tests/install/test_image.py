"""`make image`: builds the Dockerfile and runs it, with whichever of Docker, Podman and Buildah works here.

Where the base image cannot be pulled, a minimal Debian with its own Python stands in for it.
"""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import uuid
import warnings

import pytest

from testkit.bank import Bank
from testkit.processes import ROOT, client, free_port, wait_for
from testkit.rig import Rig
from tests.install import debian
from tests.install.debian import run

USER = 10001
# Podman would otherwise ask for higher limits than some machines allow.
OPTIONS = ["--network=host", "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
PATH = "PATH=/usr/local/bin:/usr/bin:/usr/sbin"


def succeeds(*command):
    return bool(shutil.which(command[0])) and subprocess.run(command, capture_output=True).returncode == 0


class Docker:
    def __init__(self, program):
        self.program = program

    def import_folder(self, root, name, variables):
        run("tar", "-C", root, "-cf", archive := root.with_suffix(".tar"), ".")
        run(self.program, "import", *(f"--change=ENV {each}" for each in variables), archive, name)

    def build(self, *arguments):
        # The other format, OCI, has no health check.
        run(self.program, "build", *OPTIONS, *arguments, env=os.environ | {"BUILDAH_FORMAT": "docker"})

    def settings(self, image):
        (found,) = json.loads(run(self.program, "image", "inspect", image))
        return found | found["Config"]  # Podman has the health check at the top.

    def command(self, image, options, *command):
        return [self.program, "run", "--rm", *OPTIONS, *options, image, *command]

    def terminate(self, container):
        container.terminate()

    def remove(self, image):
        run(self.program, "rmi", "--force", image)


class Buildah(Docker):
    _container = None

    def import_folder(self, root, name, variables):
        container = run("buildah", "from", "scratch").strip()
        run("buildah", "add", container, root, "/")
        run("buildah", "config", *(f"--env={each}" for each in variables), container)
        run("buildah", "commit", "--rm", container, name)

    def settings(self, image):
        return json.loads(run("buildah", "inspect", "--type=image", image))["Docker"]["config"]

    def remove(self, image):
        if self._container:
            run("buildah", "rm", self._container)
        self._container = None
        super().remove(image)

    def command(self, image, options, *command):
        container = self._container = self._container or run("buildah", "from", "--pull-never", *OPTIONS, image).strip()
        command = command or ["sh", "-c", 'echo $$; exec "$@"', "-", *self.settings(image)["Cmd"]]
        return ["buildah", "run", "--isolation=chroot", *options, container, "--", *command]

    def terminate(self, container):
        """Buildah would pass SIGTERM on as SIGKILL."""
        os.kill(int(container.stdout.readline()), signal.SIGTERM)


@pytest.fixture(scope="module")
def engine():
    for program in os.environ.get("HSGATE_ENGINE", "docker podman buildah").split():
        if succeeds(program, "info"):
            return (Buildah if program == "buildah" else Docker)(program)
    pytest.fail("this needs Docker, Podman or Buildah")


@pytest.fixture(scope="module")
def base(engine, tmp_path_factory):
    name = re.match("ARG BASE=(.*)", (ROOT / "Dockerfile").read_text())[1]
    if succeeds(engine.program, "pull", name):
        yield name
        return
    warnings.warn(f"{name} cannot be pulled, so a minimal Debian with Python {debian.PYTHON} stands in", stacklevel=1)
    root = debian.make(tmp_path_factory.mktemp("base") / "root")
    run("chroot", root, "python3", "-m", "venv", "/usr/local")
    # The build fetches the embedding model, so the stand-in reaches Hugging Face as this machine does.
    shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/trusted.pem")
    hub = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("HF_HUB_")]
    stand_in = f"localhost/hsgate-base:{uuid.uuid4().hex}"
    engine.import_folder(root, stand_in, [PATH, "SSL_CERT_FILE=/etc/trusted.pem", *hub])
    yield stand_in
    engine.remove(stand_in)


@pytest.fixture(scope="module")
def image(engine, base):
    engine.build(f"--build-arg=BASE={base}", f"--tag={(name := f'localhost/hsgate:{uuid.uuid4().hex}')}", ROOT)
    yield name
    engine.remove(name)


def test_the_image(engine, image, tmp_path):
    settings, port, volume = engine.settings(image), free_port(), tmp_path / "data"
    assert "HINDSIGHT_GATE_LISTEN=0.0.0.0:8889" in settings["Env"]
    (config := tmp_path / "config.yaml").touch(0o644)
    volume.mkdir()
    options = [f"--volume={config}:/app/config.yaml:ro", f"--volume={volume}:/data"]
    options += [f"--env=HINDSIGHT_GATE_LISTEN=127.0.0.1:{port}"]
    assert run(*engine.command(image, [], "stat", "-c", "%u %a", "/data")).split() == [str(USER), "700"]
    run(*engine.command(image, [*options, "--user=0"], "chown", str(USER), "/data"))  # As a named volume would be.
    health_check = engine.command(image, options, *settings["Healthcheck"]["Test"][1:])
    assert not succeeds(*health_check)

    with Rig() as hindsight:
        config.write_text(f"hindsight_base_url: {hindsight.url}\nwindows: []\n")
        bank = Bank(client(f"http://127.0.0.1:{port}"))
        for turn in ("before the stop", "after it"):
            container = subprocess.Popen(engine.command(image, options), stdout=subprocess.PIPE, text=True)
            try:
                wait_for(lambda: bank.http.get("/healthz"))
                assert succeeds(*health_check)
                wait_for(lambda: bank.http.get("/admin/status").json()["searchable"]["by_meaning"])
                bank.append("d", turn)
                if turn == "after it":
                    assert run(*engine.command(image, options, "hsgate", "flush", "--wait")) == "Flushed.\n"
            finally:
                engine.terminate(container)
                log = container.stdout.read()
                container.wait()
            assert "event=stopped" in log
        assert bank.on(hindsight).text("d") == "before the stop\nafter it"
    assert run(*engine.command(image, options, "stat", "-c", "%u", "/data/queue.db")) == f"{USER}\n"
    assert not (volume / "models").exists(), "the gate fetched a model that the image should have"
    assert "CC BY-SA 4.0" in run(*engine.command(image, [], "cat", "/app/CREDITS.md"))
