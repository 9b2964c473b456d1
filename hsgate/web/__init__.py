"""The HTTP side. `root.Root` sends each request to the one module that answers it."""
