"""The gate's own spans, for those who install the `otel` extra and name a collector."""

from collections.abc import Mapping

from hsgate.telemetry import logs


class Tracer:
    """A tracer that records nothing."""

    def record(self, name: str, traceparent: str | None, start: float, end: float, **attributes: str | int) -> None:
        pass


class OtelTracer(Tracer):
    def __init__(self, environ: Mapping[str, str]) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.propagate import extract
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        named = "OTEL_SERVICE_NAME" in environ or "service.name=" in environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        provider = TracerProvider(resource=Resource.create({} if named else {"service.name": "hsgate"}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = provider.get_tracer("hsgate")
        self._extract = extract

    def record(self, name: str, traceparent: str | None, start: float, end: float, **attributes: str | int) -> None:
        parent = self._extract({"traceparent": traceparent} if traceparent else {})
        named = {f"hsgate.{key}": value for key, value in attributes.items()}
        self._tracer.start_span(name, parent, attributes=named, start_time=int(start * 1e9)).end(int(end * 1e9))


def tracer_for(environ: Mapping[str, str]) -> Tracer:
    endpoint = environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")
    if not endpoint or environ.get("OTEL_TRACES_EXPORTER") == "none":
        return Tracer()
    try:
        return OtelTracer(environ)
    except ImportError:
        logs.warn("tracing_off", mend="install hsgate with its otel extra")
        return Tracer()
