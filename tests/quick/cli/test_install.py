"""How the command line finds a gate, with no variable or option."""

import pytest

from hsgate.cli.install import Install
from hsgate.queue.folder import Folder


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    (folder := Folder(tmp_path / "state/hsgate")).path.mkdir(parents=True)
    folder.note_start("http://127.0.0.1:1", tmp_path / "clone/config.yaml")
    return folder


@pytest.fixture
def service(tmp_path):
    (etc := tmp_path / "etc/hsgate").mkdir(parents=True)
    (etc / "config.yaml").touch()
    (etc / "env").write_text('# A comment.\nHINDSIGHT_GATE_TZ="Asia/Tokyo"\nHA_TOKEN=a${b}c\n')
    return etc


def test_a_gate_of_the_users_own_and_the_config_that_it_was_started_with(own, tmp_path):
    found = Install(None, {}, tmp_path)
    assert (found.folder.path, found.config) == (own.path, tmp_path / "clone/config.yaml")


def test_the_service_comes_before_a_gate_of_the_users_own_unless_that_is_running(own, service, tmp_path):
    found = Install(None, {}, tmp_path)
    assert (found.folder.path, found.config) == (tmp_path / "var/lib/hsgate", service / "config.yaml")
    assert (found.environ["HINDSIGHT_GATE_TZ"], found.environ["HA_TOKEN"]) == ("Asia/Tokyo", "a${b}c")
    own.claim()
    assert Install(None, {}, tmp_path).folder.path == own.path


def test_the_services_variables_can_move_its_folder(own, service, tmp_path):
    (service / "env").write_text(f"HINDSIGHT_GATE_DATA={tmp_path}/moved")
    assert Install(None, {}, tmp_path).folder.path == tmp_path / "moved"


def test_the_services_config_names_the_service_before_it_has_been_written(own, tmp_path):
    found = Install(str(tmp_path / "etc/hsgate/config.yaml"), {}, tmp_path)
    assert (found.is_service, found.folder.path) == (True, tmp_path / "var/lib/hsgate")


def test_what_is_named_wins(own, service, tmp_path):
    found = Install(None, {"HINDSIGHT_GATE_DATA": str(tmp_path / "other")}, tmp_path)
    assert (found.folder.path, found.config, "HA_TOKEN" in found.environ) == (tmp_path / "other", None, False)
    assert Install("/mine.yaml", {}, tmp_path).config.name == "mine.yaml"
    named = Install(None, {"HINDSIGHT_GATE_DATA": str(tmp_path / "var/lib/hsgate")}, tmp_path)
    assert named.config == service / "config.yaml"
