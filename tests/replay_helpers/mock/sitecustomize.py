"""With this folder on `PYTHONPATH`, `python -m sglang.launch_server` starts the mock. The rest of SGLang is real."""

import os
import sys

if sys.orig_argv[1:3] == ["-m", "sglang.launch_server"]:
    os.execv(sys.executable, [sys.executable, "-m", "mock_server", *sys.orig_argv[3:]])
