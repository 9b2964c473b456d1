"""The HTTP side. `router.Router` sends each request to the one module that answers it."""
