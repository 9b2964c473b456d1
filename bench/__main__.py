"""python -m bench [gpu] [recall] [speed] [scale] [stalls] [limits]"""

import sys
from importlib import import_module

for name in sys.argv[1:] or ["gpu", "recall", "speed", "scale", "stalls", "limits"]:
    import_module(f"bench.{name}").main()
