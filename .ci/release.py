#!/usr/bin/env python3
"""Releases: `check` is for a pull request, and `publish` for main. The version is the one in pyproject.toml.

The tag is pushed last, and marks the release as done. Until then, `publish` can be run again from the start.
"""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

Version = tuple[int, ...]


def run(*command: str, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        sys.exit(f"{done.stdout}release: `{' '.join(command)}` failed.")
    return done.stdout.strip()


def version_at(commit: str) -> str:
    version = str(tomllib.loads(run("git", "show", f"{commit}:pyproject.toml"))["project"]["version"])
    if not re.fullmatch(r"(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}", version):
        sys.exit(f"release: write the version in pyproject.toml as X.Y.Z, not {version}.")
    return version


def numbers(version: str) -> Version:
    return tuple(map(int, version.split(".")))


def notes_for(version: str) -> str:
    changelog = Path("CHANGELOG.md").read_text(encoding="utf-8")
    section = re.search(rf"^## {re.escape(version)}(?: [^\n]*)?$(.*?)(?=^## |\Z)", changelog, re.MULTILINE | re.DOTALL)
    if not (section and section[1].strip()):
        sys.exit(f"release: say what changes under `## {version}` in CHANGELOG.md.")
    return section[1].strip()


def released() -> dict[str, str]:
    """Each version that has a tag, and its commit. An annotated tag's commit is listed after the tag itself."""
    tags = re.findall(
        r"^(\w+)\trefs/tags/v(\d+\.\d+\.\d+)(?:\^\{\})?$", run("git", "ls-remote", "origin"), re.MULTILINE
    )
    return {version: commit for commit, version in tags}


def check() -> None:
    run("git", "fetch", "--quiet", "origin", "main")
    version, newest = version_at("HEAD"), max([version_at("FETCH_HEAD"), *released()], key=numbers)
    if numbers(version) <= numbers(newest):
        sys.exit(f"release: raise the version in pyproject.toml above {newest}.")
    notes_for(version)
    print(f"This will be release {version}.")


def publish() -> None:
    version, tags = version_at("HEAD"), released()
    if tags.get(version) == run("git", "rev-parse", "HEAD"):
        print(f"{version} is already released.")
        return
    if version in tags:
        sys.exit(f"release: {version} was released from another commit. Raise the version in pyproject.toml.")
    notes, registry = notes_for(version), setting("REGISTRY").rstrip("/").lower()
    user, password = setting("REGISTRY_USER"), setting("REGISTRY_PASSWORD")

    run(sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", ".")
    is_newest = all(numbers(other) < numbers(version) for other in tags)  # An old run must not move `latest` back.
    names = [f"{registry}/hsgate:{tag}" for tag in ([version, "latest"] if is_newest else [version])]
    run("docker", "build", *(f"--tag={name}" for name in names), ".")
    run("docker", "login", f"--username={user}", "--password-stdin", registry.partition("/")[0], stdin=password)
    for name in names:
        run("docker", "push", name)

    os.environ["GIT_COMMITTER_NAME"], os.environ["GIT_COMMITTER_EMAIL"] = "hsgate release", ""
    message = f"hsgate {version}\n\n{notes}\n"
    run("git", "tag", "--force", "--annotate", "--cleanup=verbatim", "--file=-", f"v{version}", stdin=message)
    run("git", "push", "--quiet", "origin", f"refs/tags/v{version}")
    print(f"Released {' and '.join(names)}.")


def setting(name: str) -> str:
    return os.environ.get(name, "").strip() or sys.exit(f"release: set {name} in the repository's Actions settings.")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["check"]:
            check()
        case ["publish"]:
            publish()
        case _:
            sys.exit("usage: release.py check | publish")
