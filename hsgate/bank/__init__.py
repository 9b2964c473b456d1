"""A bank as its caller sees it: what Hindsight holds, with the caller's queued writes applied.

This layer takes and returns plain values, and knows no protocol. Hindsight stays the judge of access,
so a method that shows or changes queued writes is handed `forward`, which makes the client's own call.
It gives Hindsight's answer, or None if the call was allowed but the thing is absent. If the call is
refused it raises, and the call that it came from passes the refusal on.
"""
