# Every setting of hsgate's, with its default. To change one, remove the # that stands right before it and its section's.
# Nothing is set here, so a recipe from the manual can be pasted at the end. `hsgate init` writes a short config for you.
# SIGHUP reloads all settings but listen, hindsight_base_url, identity_headers, model and embedding_model.

# HOST:PORT, or a Twisted endpoint string such as unix:/run/hsgate/hsgate.sock.
#listen: 127.0.0.1:8889

# Hindsight's API, without /v1. http or https; it may have a path prefix.
#hindsight_base_url: http://127.0.0.1:8888

# The zone that the windows are in, such as Europe/Berlin or UTC+8. With no value, it is the machine's.
#timezone:

# How long Hindsight may stay silent on a request that is passed through. A slow reflect takes 1,800 s.
#proxy_timeout_seconds: 1830

# When the queue drains. The end is excluded, and 24:00 is allowed. Windows may overlap or wrap midnight; one that
# wraps belongs to the day on which it starts. A window may have `days: [fri, sat]`, and a signal under `when`.
# Write [] for none.
#windows:
#  - {start: "01:00", end: "07:00"}

#drain:
#  idle_seconds:                     # Drain outside the windows too, once the GPU has been idle for this long.
#  max_age_seconds:                  # A document this old goes regardless of windows and busy signals.
#  settle_seconds: 150               # A document that is still being written to waits this long after its last write.
#  quiet_seconds: 30                 # The wait after a busy signal or a chat. 2 s where an abort costs nothing.
#  consolidate: false                # Set it if Hindsight has HINDSIGHT_API_ENABLE_AUTO_CONSOLIDATION=false.
#  batch_seconds: 60                 # An operation takes as many documents as fit in this. 0 means one.
#  spacing_seconds: 1                # Rest between two operations.
#  submit_timeout_seconds: 30        # For the submit, and for each poll.
#  op_poll_interval_seconds: 1       # The first polls come sooner.
#  op_deadline_seconds: 3600         # Past this, an operation is stuck: it holds its documents, and the others go on.
#  follow_on_deadline_seconds: 1800  # The longest wait for the consolidation and refreshes that follow one.
#  poll_interval_seconds: 5          # How often a waiting drain looks again, and reads the signals.
#  retry_backoff_seconds: 60         # A failed write's first wait, which doubles; the longest wait in an outage.
#  max_attempts: 5                   # Then the write is set aside. Outages spend none.
#  max_append_tokens: 10000          # For an append and for a batch. At most HINDSIGHT_API_RETAIN_BATCH_TOKENS.

# The model proxy, which makes Hindsight's calls give way to people. It is off unless it has a base_url.
# It may be a list of servers that share the GPU, each with its own listen. docs/model-proxy.md explains it.
#model:
#  base_url: http://127.0.0.1:8080   # An example: llama.cpp, Ollama, vLLM, or a gateway.
#  listen: 127.0.0.1:8890
#  parallel:                         # Background calls at once. With no value, the gate finds the best number.
#  timeout_seconds:                  # Hindsight's LLM timeout, for providers that do not state it. With no value, 120.
#  elsewhere: []                     # Models that do not use this GPU, such as ["claude-*"]. They hold nothing up.
#  allowed_hosts: []                 # Further names under which it is reached, such as ["*.ts.net"].

# Signals that say when the GPU is in use. docs/scheduling.md has recipes, and docs/reference.md their keys.
#busy: []

# Rules for writes that go at once, such as [{bank: "alerts-*"}, {tag: urgent, synchronous: true}].
#urgent: []

# Add matching passages of queued text to recall's results and to reflect's context, and facts that await consolidation.
#recall_queued: true

# The model that finds queued text by meaning, on the CPU: its name on Hugging Face, a folder, or none.
# The default knows only English. For other languages, name sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2.
#embedding_model: Xenova/all-MiniLM-L6-v2

# Answer a poll of a queued write with `completed`, and leave it out of `pending_operations`,
# since it can be read and recalled. With false, clients that poll wait until it is delivered.
#report_queued_as_completed: true

# Headers that, beside Authorization, tell callers apart. Name those in Hindsight's
# HINDSIGHT_API_EXTENSION_PASSTHROUGH_HEADERS.
#identity_headers: []

#limits:
#  retain_body_bytes: 64MiB      # 413 past it.
#  retain_items: 10000           # 413
#  passthrough_body_bytes: 1GiB  # 413
#  json_depth: 64                # 422
#  queue_bytes: 4GiB             # 503 with Retry-After.

# Where the bare counts need no token. Nor do flush, pause and resume, unless Hindsight itself needs a key.
#admin:
#  trusted_networks: [127.0.0.0/8, "::1"]

#monitoring:
#  bank_labels: false   # Per-bank gauges. They show bank ids to whoever can read /metrics.
#  log_requests: false  # A line for each request, with its route's template.
