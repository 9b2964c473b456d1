"""The files in deploy/, checked by the programs that read them, and the traces."""

import json
import subprocess

import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from testkit.bank import Bank
from testkit.processes import BIN, ROOT, GateProcess, client, free_port, wait_for
from testkit.rig import Rig
from tests.e2e.conftest import program
from tests.support.servers import serving


def test_promtool_accepts_the_metrics_and_the_alerts(gate, bank):
    gate.reload(monitoring={"bank_labels": True})
    bank.submit("d", "text")
    gate.flush()
    bank.submit("d", bank.text("d"))
    for arguments in (["check", "metrics"], ["test", "rules", ROOT / "deploy/alerts_test.yml"]):
        done = subprocess.run(
            [program("promtool"), *arguments], input=gate.http.get("/metrics").content, capture_output=True
        )
        assert (done.returncode, done.stderr) == (0, b"")


def test_every_dashboard_query_finds_data_in_a_real_prometheus(server, gate, bank, tmp_path):
    model = {"base_url": server.model_url, "listen": f"127.0.0.1:{free_port()}"}
    gate.configure(windows=[{"start": "03:00", "end": "03:01", "days": ["sun"]}], model=model)
    gate.stop()
    gate.start()
    bank.submit("d", "text")
    gate.flush()
    bank.submit("d", bank.text("d"))
    scrape = {
        "job_name": "hsgate",
        "scrape_interval": "1s",
        "static_configs": [{"targets": [f"127.0.0.1:{gate.port}"]}],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [scrape]}))
    address = f"127.0.0.1:{free_port()}"
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=tsdb", f"--web.listen-address={address}"]
    prometheus = subprocess.Popen([program("prometheus"), *options], cwd=tmp_path, stderr=subprocess.DEVNULL)
    http = client(f"http://{address}/api/v1")

    def found(query):
        reply = http.get("/query", params={"query": query.replace("$instance", ".*").replace("$__rate_interval", "1m")})
        return reply.is_success and reply.json()["data"]["result"]

    try:
        panels = json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
        for query in [target["expr"] for panel in panels for target in panel["targets"]]:
            assert wait_for(lambda query=query: found(query), 30, query)
    finally:
        prometheus.terminate()
        prometheus.wait()


def test_systemd_accepts_the_units(tmp_path):
    for name in ("hsgate.service", "hsgate.socket", "hsgate-model.socket"):
        (tmp_path / name).write_text((ROOT / "deploy" / name).read_text().replace("/opt/hsgate/bin", str(BIN)))
    done = subprocess.run([program("systemd-analyze"), "verify", *tmp_path.iterdir()], capture_output=True, text=True)
    assert (done.returncode, [line for line in done.stderr.splitlines() if "hsgate" in line]) == (0, [])


def test_the_gates_spans_and_hindsights_extraction_join_the_callers_trace(tmp_path):
    trace, spans, exported = "ab" * 16, set(), []

    def collect(request):
        exported.append(body := request.body())
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            spans.update((span.name, span.trace_id.hex()) for scope in resource.scope_spans for span in scope.spans)
        request.reply(200, b"")

    with serving(collect) as collector:
        soon = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
        traced = {"HINDSIGHT_API_OTEL_TRACES_ENABLED": "true", "HINDSIGHT_API_OTEL_EXPORTER_OTLP_ENDPOINT": collector}
        with (
            Rig(env=soon | traced) as rig,
            GateProcess(tmp_path, rig.url, soon | {"OTEL_EXPORTER_OTLP_ENDPOINT": collector}) as gate,
        ):
            body = {"items": [{"content": "private words"}], "async": True}
            Bank(gate.http).call("POST", "/memories", json=body, headers={"traceparent": f"00-{trace}-{'c' * 16}-01"})
            gate.flush()
            wait_for(
                lambda: {(name, trace) for name in ("hsgate.accept", "hsgate.drain", "hindsight.retain")} <= spans,
                20,
                spans,
            )
    assert not [body for body in exported if b"hsgate.accept" in body and b"private words" in body]
