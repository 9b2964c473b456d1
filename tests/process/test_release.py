"""`.ci/release.py`, against a bare repository. A script that notes its arguments stands in for `docker`."""

import os
import subprocess
import sys

import pytest

from testkit.processes import ROOT

PROJECT = """
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
[project]
name = "hsgate"
version = "{}"
"""
BACKEND = """
import tomllib, zipfile
def build_wheel(folder, *_, **__):
    version = tomllib.load(open("pyproject.toml", "rb"))["project"]["version"]
    with zipfile.ZipFile(f"{folder}/hsgate-{version}-py3-none-any.whl", "w") as wheel:
        metadata = f"Metadata-Version: 2.1\\nName: hsgate\\nVersion: {version}\\n"
        wheel.writestr(f"hsgate-{version}.dist-info/METADATA", metadata)
        wheel.writestr(f"hsgate-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\\n")
    return f"hsgate-{version}-py3-none-any.whl"
"""
DOCKER = '#!/bin/sh\necho "$* $(cat)" >> "$0.log"\n[ "$*" != "$FAIL_ON" ]\n'
IMAGE = "registry.test/owner/hsgate"


class Repository:
    def __init__(self, folder):
        self.origin, self.clone, self._docker = folder / "origin", folder / "clone", folder / "docker"
        self._docker.write_text(DOCKER)
        self._docker.chmod(0o755)
        self.env = os.environ | {
            "PATH": f"{folder}:{os.environ['PATH']}",
            "GIT_CONFIG_GLOBAL": os.devnull,
            "REGISTRY": "registry.test/Owner/",
            "REGISTRY_USER": "user",
            "REGISTRY_PASSWORD": "the-password",
        }
        self.clone.mkdir()
        self.git("init", "--bare", "--initial-branch=main", self.origin)
        self.git("init", "--initial-branch=main")
        self.git("remote", "add", "origin", self.origin)
        (self.clone / "backend.py").write_text(BACKEND)

    def git(self, *arguments):
        command = ["git", "-c", "user.name=test", "-c", "user.email=", *arguments]
        return subprocess.run(command, cwd=self.clone, env=self.env, check=True, capture_output=True, text=True).stdout

    def commit(self, version, changelog=None, merged=False):
        (self.clone / "pyproject.toml").write_text(PROJECT.format(version))
        (self.clone / "CHANGELOG.md").write_text(
            changelog or f"## {version}\n\n### Added\n\n- This.\n\n## 0.0.1\n\nOld."
        )
        self.git("add", "backend.py", "pyproject.toml", "CHANGELOG.md")
        self.git("commit", "--allow-empty", "--message", version)
        if merged:
            self.git("push", "origin", "main")

    def release(self, verb, **env):
        command = [sys.executable, ROOT / ".ci/release.py", verb]
        return subprocess.run(command, cwd=self.clone, env=self.env | env, capture_output=True, text=True)

    def tags(self):
        return self.git("-C", self.origin, "tag", "--format=%(refname:short) %(objecttype)").splitlines()

    def docker_calls(self):
        """Since this was last asked."""
        (log := self._docker.with_suffix(".log")).touch()
        calls = [line.strip() for line in log.read_text().splitlines()]
        log.unlink()
        return calls


@pytest.fixture
def repository(tmp_path):
    repository = Repository(tmp_path)
    repository.commit("0.9.0", merged=True)
    return repository


@pytest.mark.parametrize(
    ("version", "changelog", "refusal"),
    [
        ("0.10.0", None, None),
        ("0.9.1", "## 0.9.1 (2026-01-01)\r\n\r\nMended.", None),
        ("0.9.0", None, "above 0.9.0"),
        ("0.8.0", None, "above 0.9.0"),
        ("0.10", None, "as X.Y.Z"),
        ("0.9.1", "## 0.9.10\n\nAnother. See 0.9.1.", "under `## 0.9.1`"),
        ("0.9.1", "## 0.9.1\n\n## 0.9.0\n\nOld.", "under `## 0.9.1`"),
    ],
)
def test_a_pull_request_must_raise_the_version_and_say_what_changes(repository, version, changelog, refusal):
    repository.commit(version, changelog)
    checked = repository.release("check")
    assert (checked.returncode, (refusal or "") in checked.stderr) == (1 if refusal else 0, True)


def test_a_merge_is_published_once(repository):
    published = repository.release("publish")
    assert repository.docker_calls() == [
        f"build --tag={IMAGE}:0.9.0 --tag={IMAGE}:latest .",
        "login --username=user --password-stdin registry.test the-password",
        f"push {IMAGE}:0.9.0",
        f"push {IMAGE}:latest",
    ]
    assert "the-password" not in published.stdout + published.stderr
    assert (repository.clone / "dist/hsgate-0.9.0-py3-none-any.whl").exists()
    tag = repository.git("-C", repository.origin, "cat-file", "tag", "v0.9.0")
    assert tag.endswith("hsgate 0.9.0\n\n### Added\n\n- This.\n")

    assert repository.release("publish").returncode == 0
    assert (repository.docker_calls(), repository.tags()) == ([], ["v0.9.0 tag"])
    repository.commit("0.9.0", merged=True)
    assert "from another commit" in repository.release("publish").stderr
    assert repository.docker_calls() == []


def test_a_release_that_failed_halfway_can_be_run_again_and_never_moves_latest_back(repository):
    assert repository.release("publish", FAIL_ON=f"push {IMAGE}:latest").returncode == 1
    assert repository.tags() == []
    repository.commit("0.10.0", merged=True)
    assert repository.release("publish").returncode == 0
    repository.git("checkout", "HEAD^")
    repository.docker_calls()
    assert repository.release("publish").returncode == 0
    assert [call for call in repository.docker_calls() if call.startswith("push")] == [f"push {IMAGE}:0.9.0"]
    assert repository.tags() == ["v0.10.0 tag", "v0.9.0 tag"]


def test_a_missing_setting_is_named_before_anything_is_built(repository):
    assert "set REGISTRY in" in repository.release("publish", REGISTRY="").stderr
    assert (repository.docker_calls(), repository.tags()) == ([], [])
