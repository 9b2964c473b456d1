# Hindsight with the gate in front of it. Clients keep port 8888, which is now the gate's.
# Chat clients reach the model server, at MODEL_URL, through the gate's port 8890.
# Put Hindsight's own settings, its provider and model at least, in hindsight.env beside this file.
services:
  hindsight:
    image: ${HINDSIGHT_IMAGE:-ghcr.io/vectorize-io/hindsight:1.2.0}
    env_file: hindsight.env
    environment:
      # By default this is the container's id, and a new container never finishes the old one's work.
      HINDSIGHT_API_WORKER_ID: hindsight
      # The control plane retains and deletes too, so it goes through the gate.
      HINDSIGHT_CP_DATAPLANE_API_URL: http://hsgate:8889
      HINDSIGHT_API_LLM_BASE_URL: http://hsgate:8890/hindsight/v1
      HINDSIGHT_API_LLM_TIMEOUT: "1800"
    ports:
      - 127.0.0.1:9999:9999
    extra_hosts:
      - host.docker.internal:host-gateway  # For an embedding server on the host.
    volumes:
      - hindsight-data:/home/hindsight/.pg0
    stop_grace_period: 30s  # Or Docker kills its PostgreSQL.
    restart: unless-stopped

  hsgate:
    build: ..
    ports:
      - 127.0.0.1:8888:8889
      - 127.0.0.1:8890:8890
    environment:
      HINDSIGHT_GATE_UPSTREAM: http://hindsight:8888
      HINDSIGHT_GATE_TZ: ${TZ:?set TZ to your time zone, such as Europe/Berlin}
      HINDSIGHT_GATE_MODEL_UPSTREAM: ${MODEL_URL:-http://host.docker.internal:11434}
      HINDSIGHT_GATE_MODEL_LISTEN: 0.0.0.0:8890
      HINDSIGHT_GATE_MODEL_TIMEOUT: "1800"
    extra_hosts:
      - host.docker.internal:host-gateway  # For a model server on the host.
    volumes:
      - hsgate-data:/data
      - ./hsgate.yaml:/app/config.yaml:ro
    stop_grace_period: 70s
    restart: unless-stopped

  # A chat client in another container reaches both ports under the name hsgate. Start this one with `--profile chat`.
  open-webui:
    profiles: [chat]
    image: ghcr.io/open-webui/open-webui:main
    environment:
      OLLAMA_BASE_URL: http://hsgate:8890
      OPENAI_API_BASE_URL: http://hsgate:8890/v1
    ports:
      - 127.0.0.1:3000:8080
    volumes:
      - open-webui-data:/app/backend/data
    restart: unless-stopped

volumes:
  hindsight-data:
    name: ${HINDSIGHT_VOLUME:-hindsight-data}  # The name in Hindsight's own README, so that its memories are kept.
  hsgate-data:
  open-webui-data:
