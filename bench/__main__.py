"""python -m bench [model] [lulls] [drain] [recall] [routes] [speed] [scale] [stalls] [limits]"""

import sys
from importlib import import_module

for name in sys.argv[1:] or [
    "model",
    "lulls",
    "drain",
    "recall",
    "routes",
    "speed",
    "scale",
    "stalls",
    "limits",
]:
    import_module(f"bench.{name}").main()
