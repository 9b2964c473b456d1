"""The HTTP side. `root.Router` sends each request to the one module that answers it."""
