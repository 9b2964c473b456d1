"""The HTTP side.

`router.py` finds a request in the table in `hindsight/routes.py`. If the queue has no part in it, `relay.py` passes it
on unread. Otherwise `pipeline.py` takes the same steps for REST and MCP.
"""
