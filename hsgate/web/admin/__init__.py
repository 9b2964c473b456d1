"""The routes that are the gate's own: the admin API, its page, health checks and metrics."""
