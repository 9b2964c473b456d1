# hsgate's settings. Every value shown is the default, so any line can be left out.
# SIGHUP reloads all of them but listen, hindsight_base_url, identity_headers, model and embedding_model.

# HOST:PORT, or a Twisted endpoint string such as unix:/run/hsgate/hsgate.sock.
listen: 127.0.0.1:8889

# Hindsight's API, without /v1. http or https; it may have a path prefix.
hindsight_base_url: http://127.0.0.1:8888

# The IANA zone that the windows are in, or an offset such as UTC+8. Left out, it is the machine's.
# timezone: Europe/Berlin

# How long Hindsight may stay silent on a request that is passed through. A slow reflect takes 1,800 s.
proxy_timeout_seconds: 1830

# When the queue drains. The end is excluded, and 24:00 is allowed. Windows may overlap or wrap
# midnight; one that wraps belongs to the day on which it starts. [] means only on flush.
windows:
  - start: "01:00"
    end: "07:00"
  # - {start: "22:00", end: "10:00", days: [fri, sat]}
  # A window may also need a signal to hold, with or without times. Signals are explained under busy.
  # - when: {url: "http://homeassistant:8123/api/states/sensor.price", headers: {Authorization: "Bearer ${HA_TOKEN}"}, json: state, below: 0.15}

drain:
  batch_seconds: 60                 # An operation takes as many documents as fit in this. 0 means one.
  spacing_seconds: 1                # Rest between two operations.
  submit_timeout_seconds: 30        # For the submit, and for each poll.
  op_poll_interval_seconds: 1       # The first polls come sooner.
  op_deadline_seconds: 3600         # Past this, an operation is stuck: it holds its documents, and the others go on.
  follow_on_deadline_seconds: 1800  # The longest wait for the consolidation and refreshes that follow one.
  poll_interval_seconds: 5          # How often a waiting drain looks again, and reads the signals.
  retry_backoff_seconds: 60         # A failed write's first wait, which doubles; the longest wait in an outage.
  max_attempts: 5                   # Then the write is set aside. Outages spend none.
  max_append_tokens: 10000          # For an append and for a batch. At most Hindsight's HINDSIGHT_API_RETAIN_BATCH_TOKENS.

  # Consolidate each bank once, when its queue is done, and not after every retain. It takes two lines:
  #   here:          consolidate: true
  #   on Hindsight:  HINDSIGHT_API_ENABLE_AUTO_CONSOLIDATION=false
  consolidate: false

  # An operation starts only after this long with no busy signal, recall, reflect or chat through the model proxy.
  quiet_seconds: 30

  # Drain outside the windows too, once no chat, recall or busy signal has used the GPU for this long.
  # idle_seconds: 60

  # A document that is still being written to waits this long after its last write.
  settle_seconds: 300

  # A document this old goes regardless of windows and busy signals.
  # max_age_seconds: 86400

# The model proxy, which makes Hindsight's own calls give way to people. docs/model-proxy.md explains it.
# model:
#   base_url: http://127.0.0.1:8080   # llama.cpp, Ollama, vLLM, or a gateway.
#   listen: 127.0.0.1:8890
#   parallel: 1                       # Background calls at once. Raise it for vLLM.
#   timeout_seconds: 120              # Hindsight's LLM timeout. It matters only if you have lowered that.

# Signals that say when the GPU is in use. A signal reads one value from a page, and tests it.
busy: []
#  - url: http://127.0.0.1:8000/metrics
#    metric: vllm:num_requests_running   # A Prometheus series; or `json:` and a JMESPath expression.
#    labels: {model_name: my-model}
#    above: 0                            # Or below, or both, or equals.
#    headers: {Authorization: "Bearer ${VLLM_KEY}"}   # ${NAME} comes from the environment.
#    timeout_seconds: 5                  # A page that is slower than this counts as busy.
#    interval_seconds: 900               # The least time between two requests. Left out, the gate chooses.

# Writes that make their document due at once. Every condition in a rule must hold.
urgent: []
#  - bank: "alerts-*"
#  - tag: urgent
#  - synchronous: true

# Add matching passages of queued text to recall's results and to reflect's context.
recall_queued: true

# The model that finds queued text by meaning, on the CPU: its name on Hugging Face, a folder, or none.
embedding_model: Xenova/all-MiniLM-L6-v2

# Answer a poll of a queued write with `completed`, and leave it out of `pending_operations`,
# since it can be read and recalled. With false, clients that poll wait until the window.
report_queued_as_completed: true

# Headers that, beside Authorization, tell callers apart. Name those in Hindsight's
# HINDSIGHT_API_EXTENSION_PASSTHROUGH_HEADERS.
identity_headers: []

limits:
  retain_body_bytes: 64MiB      # 413 past it.
  retain_items: 10000           # 413
  passthrough_body_bytes: 1GiB  # 413
  json_depth: 64                # 422
  queue_bytes: 4GiB             # 503 with Retry-After.

admin:
  # Where the bare counts need no token. Nor do flush, pause and resume, unless Hindsight itself needs a key.
  trusted_networks: [127.0.0.0/8, "::1"]

monitoring:
  bank_labels: false   # Per-bank gauges. They show bank ids to whoever can read /metrics.
  log_requests: false  # A line for each request, with its route's template.
