"""Environment variables of the test processes. pytest loads this plugin before torch."""

import importlib.util
import os
import sys
from pathlib import Path

# pytest-xdist runs one worker on each core. Kernel tests raise the count with `use_threads`, and
# their idle threads must then sleep, not spin on another worker's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# httpcore2 2.19 raises OverflowError for a connection timeout of 2³¹ ms or more.
if _timeout_seconds := os.environ.get("HF_HUB_ETAG_TIMEOUT"):
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(_timeout_seconds), 3600))

# Without a bytecode cache, every worker and subprocess would compile torch's source again.
if sys.dont_write_bytecode and not os.path.exists(importlib.util.find_spec("torch").cached):
    sys.pycache_prefix = str(Path(__file__).resolve().parents[1] / "build/pycache")
    sys.dont_write_bytecode = False
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
