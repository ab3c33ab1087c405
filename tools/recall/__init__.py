"""How many of the unquantized top-k each index format keeps. Runs on a CPU: `python -m tools.recall`."""
