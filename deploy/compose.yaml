# Clients keep port 8888, which is now the gate's. Only the gate reaches Hindsight.
services:
  hindsight:
    image: ${HINDSIGHT_IMAGE:?name the Hindsight image that you run}
    # Your own Hindsight settings and volumes go here.
    restart: unless-stopped

  hsgate:
    build: ..
    ports:
      - 127.0.0.1:8888:8889
    environment:
      HINDSIGHT_GATE_UPSTREAM: http://hindsight:8888
      HINDSIGHT_GATE_TZ: ${TZ:?set TZ to the zone of your windows, such as Europe/Berlin}
    volumes:
      - hsgate-data:/data
      - ../config.yaml:/app/config.yaml:ro
    stop_grace_period: 70s
    restart: unless-stopped

volumes:
  hsgate-data:
