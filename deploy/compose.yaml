# Hindsight with the gate in front of it. Clients keep port 8888, which is now the gate's.
# Put Hindsight's own settings, its model's at least, in hindsight.env beside this file.
services:
  hindsight:
    image: ${HINDSIGHT_IMAGE:-ghcr.io/vectorize-io/hindsight:1.2.0}
    env_file: hindsight.env
    environment:
      # By default this is the container's id, and a new container never finishes the old one's work.
      HINDSIGHT_API_WORKER_ID: hindsight
      # The control plane retains and deletes too, so it goes through the gate.
      HINDSIGHT_CP_DATAPLANE_API_URL: http://hsgate:8889
    ports:
      - 127.0.0.1:9999:9999
    extra_hosts:
      - host.docker.internal:host-gateway  # For a model server on the host.
    volumes:
      - hindsight-data:/home/hindsight/.pg0
    restart: unless-stopped

  hsgate:
    build: ..
    ports:
      - 127.0.0.1:8888:8889
    environment:
      HINDSIGHT_GATE_UPSTREAM: http://hindsight:8888
      HINDSIGHT_GATE_TZ: ${TZ:?set TZ to the zone of your windows, such as Europe/Berlin}
    extra_hosts:
      - host.docker.internal:host-gateway  # For its busy signal.
    volumes:
      - hsgate-data:/data
      - ../config.yaml:/app/config.yaml:ro
    stop_grace_period: 70s
    restart: unless-stopped

volumes:
  hindsight-data:
  hsgate-data:
