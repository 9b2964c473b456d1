ARG BASE=python:3.13-slim
FROM ${BASE}
LABEL org.opencontainers.image.licenses="MIT AND Apache-2.0 AND CC-BY-SA-4.0" \
    org.opencontainers.image.description="hsgate. /app/CREDITS.md credits the word frequencies and the model that it ships."

COPY pyproject.toml README.md LICENSE /src/
COPY hsgate /src/hsgate
COPY twisted /src/twisted
COPY config.yaml CREDITS.md /app/
RUN pip install --no-cache-dir /src \
    && rm -r /src \
    && python -m hsgate.recall.model_files "$(sed -n 's/^#embedding_model: //p' /app/config.yaml)" \
    && twistd --help >/dev/null \
    && echo 'hindsight_base_url: http://hindsight:8888' >> /app/config.yaml \
    && useradd --uid 10001 --no-create-home hsgate \
    && install -d -o hsgate -m 700 /data

# The address is set here too, so that a mounted config.yaml cannot leave the gate on the container's loopback.
ENV HINDSIGHT_GATE_DATA=/data \
    HINDSIGHT_GATE_CONFIG=/app/config.yaml \
    HINDSIGHT_GATE_LISTEN=0.0.0.0:8889
USER 10001
WORKDIR /app
VOLUME /data
EXPOSE 8889
HEALTHCHECK --interval=30s --timeout=5s \
    CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['HINDSIGHT_GATE_LISTEN'].split(':')[-1])); c.request('GET', '/healthz'); exit(c.getresponse().status != 200)"]
CMD ["twistd", "-n", "--pidfile=", "hsgate"]
