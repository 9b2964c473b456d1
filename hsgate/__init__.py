"""A durable proxy that gives Hindsight's retains to the GPU when nobody else needs it."""
