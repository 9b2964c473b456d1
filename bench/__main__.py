"""python -m bench [PART ...]. `mix` needs a larger model than the others, so it runs only when it is named."""

import sys
from importlib import import_module

PARTS = ["model", "servers", "work", "lulls", "drain", "recall", "routes", "speed", "scale", "stalls", "limits"]

for name in sys.argv[1:] or PARTS:
    import_module(f"bench.{name}").main()
