"""From nothing to the full set-up, as the README and the recipes have it, with real Hindsight and the Hermes agent."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from testkit.bank import Bank, prose
from testkit.processes import BIN, ROOT, GateProcess, client, free_port, wait_for
from testkit.rig import NEWEST, OLDEST, Rig, install_packages
from tests.support.servers import serving

HERMES = "hermes-agent[hindsight]==0.19.0"


def states(gate, *options):
    done = gate.cli("check", "--json", *options)
    report = json.loads(done.stdout)
    assert done.returncode == (not report["passed"])
    return "".join(link["state"][0] for link in report["links"]), report


def initialised(folder, rig):
    """A gate on the config that `init` has written, at ports of the test's own, and the lines for Hindsight."""
    gate, proxy = GateProcess(folder, rig.url), f"127.0.0.1:{free_port()}"
    gate.command = [BIN / "hsgate", "run"]
    gate.config.unlink()
    own = ["--listen", f"127.0.0.1:{gate.port}", "--model-listen", proxy]
    said = gate.cli(
        "init", "--hindsight", rig.url, "--model", rig.model_url, *own, stdin=subprocess.DEVNULL, check=True
    )
    gate.settings, gate.chat_url = yaml.safe_load(gate.config.read_text()), f"http://{proxy}"
    return gate, dict(re.findall(r"(HINDSIGHT_API_\w+)=(\S+)", said.stdout))


@pytest.mark.parametrize("version", [NEWEST, OLDEST])
def test_check_follows_the_set_up_from_half_done_to_done(tmp_path, version):
    """Each letter is a link that works, is broken, or has not been seen. The stand-in does not tell its context."""
    with Rig(version) as rig:
        gate, line = initialised(tmp_path, rig)
        assert states(gate, "--config", "config.yaml")[0] == "nwnwnn"
        with gate:
            assert states(gate)[0] == "nwnwnn"
            found, report = states(gate, "--prove")
            assert (found, report["passed"]) == ("nwbwnnw", False)
            assert " ".join(map("=".join, line.items())) in report["changes"][1]

            (bank := Bank(gate.http)).submit("d", "Alice keeps bees.")
            gate.drain()
            found, report = states(gate)
            assert (found, report["problems"]) == ("wwbwnn", gate.admin("status")["problems"])

            rig.stop(signal.SIGTERM)
            assert states(gate)[0][1] == "b"
            rig.start(**dict([next(iter(line.items()))]))
            assert "HINDSIGHT_API_LLM_TIMEOUT=1800" in str(states(gate, "--prove")[1]["changes"])
            rig.stop(signal.SIGTERM)
            rig.start(**line)
            before = bank.on(rig).ids(), rig.http.get("/v1/default/banks").json()
            wait_for(lambda: not gate.admin("status")["problems"])
            found, report = states(gate, "--prove")
            assert (found, report["passed"], report["done"]) == ("wwwwnnw", True, True)
            assert (bank.on(rig).ids(), rig.http.get("/v1/default/banks").json()) == before

            assert gate.cli("check").stdout.endswith("No changes are needed, unless your chat uses this GPU.\n")
            rig.control(fail_on="facts")
            found, report = states(gate, "--prove")
            assert (found[-1], report["passed"]) == ("b", False)
            rig.control(fail_on=None)

            client(gate.chat_url).post("/v1/chat/completions", json={"messages": [{"content": "Hello"}]})
            assert gate.cli("check").stdout.endswith("No changes are needed.\n")

            for change, said in (({"identity_headers": ["x"]}, "Restart"), ({"recall_queued": False}, "Reload")):
                gate.configure(**change)
                report = states(gate)[1]
                assert (report["passed"], report["changes"][0][: len(said)]) == (False, said)
                gate.stop()
                assert states(gate)[0] == "bwnwnb"
                gate.start()
                assert states(gate)[1]["done"]


def test_a_long_transcript_that_grows_gives_the_facts_that_it_gives_directly(tmp_path):
    """It is sent whole at each turn. The first turn is delivered alone, and each later third as one."""
    turns = [f"user: Mark-{number} is so. {prose(2500 if number else 0, number)}".strip() for number in range(46)]
    rig = Rig()
    gate, line = initialised(tmp_path, rig)
    rig.env |= line
    with gate, rig:
        rig.control(by_marks=True)
        banks = direct, through = Bank(rig.http), Bank(gate.http)
        for count in range(1, len(turns) + 1):
            through.submit("d", "\n".join(turns[:count]))
            gate.drain() if count in (1, 31, 46) else None
        for count in range(1, len(turns) + 1):
            direct.outcome(direct.submit("d", "\n".join(turns[:count])))
        facts = [
            [fact["text"].split()[0] for fact in each.facts("d") if fact["fact_type"] == "world"] for each in banks
        ]
        assert sorted(facts[1]) == sorted(facts[0]) == sorted(f"Mark-{number}" for number in range(len(turns)))


def recipe(language):
    page = (ROOT / "docs/recipes.md").read_text().partition("## Hermes")[2]
    return re.search(rf"```{language}\n(.*?)```", page, re.DOTALL)[1]


def test_hermes_chats_and_remembers_through_both_ports(tmp_path):
    hermes, home = install_packages("hermes-0.19.0", HERMES) / "bin/hermes", tmp_path / "hermes"
    with ExitStack() as stack:
        rig = Rig()
        gate, line = initialised(tmp_path, rig)
        rig.env |= line
        stack.enter_context(gate)
        stack.enter_context(rig)
        (home / "hindsight").mkdir(parents=True)
        (home / "config.yaml").write_text(recipe("yaml").replace("http://127.0.0.1:8890", gate.chat_url))
        (home / "hindsight/config.json").write_text(recipe("json").replace("http://127.0.0.1:8889", gate.url))
        nowhere = stack.enter_context(serving(lambda request: request.reply(403, b"")))  # Hermes looks for updates.
        env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "HERMES_HOME": str(home), "NO_PROXY": "127.0.0.1"}
        env |= {"HTTP_PROXY": nowhere, "HTTPS_PROXY": nowhere}

        def say(text):
            command = [hermes, "chat", "--quiet", "--query", text]
            subprocess.run(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, check=True, timeout=120)

        say("I am allergic to penicillin.")
        bank = Bank(gate.http, "hermes")
        assert (gate.metric("queue_writes") > 0, rig.calls("extraction")) == (True, [])
        recalled = bank.call("POST", "/memories/recall", json={"query": "penicillin", "types": ["observation"]})
        assert "I am allergic to penicillin." in recalled.json()["results"][0]["text"]
        gate.drain()
        assert "penicillin" in str([bank.on(rig).text(name) for name in bank.ids()])
        assert gate.admin("status")["model"]["jobs"]["retain"]["calls"] > 0
        assert states(gate)[1]["done"]
