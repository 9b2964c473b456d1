"""`hsgate init`, against servers of the tests' own. They stand in for those on the usual ports."""

import json
import os
import pty
import subprocess
import sys
from contextlib import ExitStack

import pytest

from hsgate.config import loading
from hsgate.recall.model_files import MULTILINGUAL
from testkit.processes import free_port
from tests.support.fake_hindsight import FakeHindsight
from tests.support.servers import serving

PROGRAM = """
import sys
from hsgate.cli import init, main
init.USUAL_HINDSIGHT, *init.USUAL_MODEL_SERVERS = sys.argv.pop(1).split()
main.main()
"""


def as_hindsight(request):
    status, value, *_ = FakeHindsight(lambda: 0, None).handle("GET", request.path, {}, b"")
    request.reply(status, value if isinstance(value, bytes) else json.dumps(value).encode())


@pytest.fixture
def servers():
    with ExitStack() as stack:
        models = [stack.enter_context(serving(lambda request: request.reply(200, b'{"data": []}'))) for _ in "ab"]
        yield stack.enter_context(serving(as_hindsight)), *models, f"http://127.0.0.1:{free_port()}"


@pytest.fixture
def init(tmp_path):
    def init(usual, *arguments, typed=None, **variables):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, (typed or "").encode())
        done = subprocess.run(
            [sys.executable, "-c", PROGRAM, " ".join(usual), "init", *arguments],
            cwd=tmp_path,
            env={"HINDSIGHT_GATE_DATA": str(tmp_path / "data"), "PATH": os.environ["PATH"]} | variables,
            stdin=subprocess.DEVNULL if typed is None else terminal,
            capture_output=True,
            text=True,
            timeout=60,
        )
        os.close(keyboard), os.close(terminal)
        assert "Traceback" not in done.stdout + done.stderr
        config = tmp_path / "config.yaml"
        return done, loading.load(config, {}) if config.exists() else None

    return init


def test_with_a_model_server_it_sets_up_the_proxy_and_lulls_and_asks_nothing(servers, init):
    hindsight, model, _, nothing = servers
    done, settings = init([hindsight, nothing, model])
    assert (settings.hindsight_base_url, settings.model[0].base_url) == (hindsight, model)
    assert settings.model[0].timeout_seconds == 1800
    assert (done.returncode, settings.windows, settings.drain.idle_seconds) == (0, (), 60)
    gate, proxy = (endpoint.split(":")[1] for endpoint in (settings.listen, settings.model[0].listen))
    for said in (
        f"Found a model server at {model}.",
        f"_BASE_URL=http://127.0.0.1:{proxy}/hindsight/v1\n  HINDSIGHT_API_LLM_TIMEOUT=1800\n",
    ):
        assert said in done.stdout
    assert done.stdout.endswith(f"Memory  http://127.0.0.1:{gate}\n  Chat    http://127.0.0.1:{proxy}/v1\n")


def test_without_one_it_sets_up_the_night(servers, init):
    hindsight, *_, nothing = servers
    done, settings = init([hindsight, nothing])
    assert (settings.model, settings.windows, "BASE_URL" in done.stdout) == (
        (),
        loading.load(None, {}).windows,
        False,
    )


def test_it_asks_only_what_it_cannot_tell_and_without_a_terminal_says_what_to_give(servers, init):
    hindsight, one, other, nothing = servers
    for usual, option in (([nothing, one], "--hindsight"), ([hindsight, one, other], "--model")):
        done, settings = init(usual)
        assert (done.returncode, option in done.stderr, settings) == (2, True, None)
    _, settings = init([nothing, one, other], typed=f"{hindsight}\n{other}/v1\n")
    assert (settings.hindsight_base_url, settings.model[0].base_url) == (hindsight, other)


def test_with_addresses_it_needs_no_terminal_and_no_running_server(servers, init):
    hindsight, model, _, nothing = servers
    done, settings = init([hindsight, model], "--hindsight", nothing, "--model", nothing)
    assert (done.returncode, settings.model[0].base_url, done.stdout.count("for now")) == (0, nothing, 2)


def test_it_takes_the_addresses_that_the_gates_variables_give(servers, init):
    hindsight, one, other, nothing = servers
    _, settings = init([nothing, one], HINDSIGHT_GATE_UPSTREAM=hindsight, HINDSIGHT_GATE_MODEL_UPSTREAM=other)
    assert (settings.hindsight_base_url, settings.model[0].base_url) == (hindsight, other)


def test_it_writes_the_gates_own_addresses_from_its_options_or_their_variables(servers, init):
    variables = {"HINDSIGHT_GATE_LISTEN": "127.0.0.1:7001", "HINDSIGHT_GATE_MODEL_LISTEN": "127.0.0.1:7002"}
    options = ["--listen", "127.0.0.1:7001", "--model-listen", "7002"]
    for done, settings in (init(servers[:2], **variables), init(servers[:2], "--overwrite", *options)):
        assert [each.split(":")[1] for each in (settings.listen, settings.model[0].listen)] == ["7001", "7002"]
        assert done.stdout.endswith("Memory  http://127.0.0.1:7001\n  Chat    http://127.0.0.1:7002/v1\n")


def test_an_address_to_listen_on_that_cannot_work_writes_nothing(servers, init):
    hindsight, model, _, nothing = servers
    for usual, options, said in (
        ([hindsight, model], ["--listen", "here"], "HOST:PORT"),
        ([hindsight, nothing], ["--model-listen", "7002"], "--model."),
    ):
        done, settings = init(usual, *options)
        assert (done.returncode, said in done.stderr, settings) == (2, True, None)


def test_it_makes_the_folder_of_the_config(servers, init, tmp_path):
    init(servers[:2], "--config", "new/hsgate.yaml")
    assert loading.load(tmp_path / "new/hsgate.yaml", {}).hindsight_base_url == servers[0]


def test_a_wrong_address_writes_nothing(servers, init):
    _, model, _, nothing = servers
    for url, said in ((model, "is not Hindsight"), ("127.0.0.1:8888", "http://HOST:PORT")):
        done, settings = init([nothing], "--hindsight", url)
        assert (done.returncode, said in done.stderr, settings) == (2, True, None)


def test_it_overwrites_nothing_unasked(servers, init, tmp_path):
    (tmp_path / "config.yaml").write_text("windows: []\n")
    usual = [servers[0], servers[1]]
    for typed in (None, "\n"):
        done, settings = init(usual, typed=typed)
        assert (done.returncode, settings.model) == (1, ())
    assert init(usual, typed="y\n")[1].model
    assert not init(usual, "--hindsight", usual[0], "--overwrite")[1].model


@pytest.mark.parametrize(
    ("variables", "is_multilingual"),
    [
        ({}, False),
        ({"LANG": "C.UTF-8"}, False),
        ({"LANG": "de_DE.UTF-8"}, True),
        ({"LANG": "de_DE", "LC_ALL": "en_GB"}, False),
    ],
)
def test_a_locale_that_is_not_english_gets_the_multilingual_model(servers, init, variables, is_multilingual):
    done, settings = init([servers[0]], **variables)
    assert (done.returncode, settings.embedding_model == MULTILINGUAL) == (0, is_multilingual)
