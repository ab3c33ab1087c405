import signal
import sys

from e2e.replay.command import app

# As an exception, a signal unwinds the blocks that stop the servers and delete the stand-in.
for number in (signal.SIGTERM, signal.SIGHUP):
    if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
        signal.signal(number, lambda received, _: sys.exit(128 + received))
app(prog_name="python -m e2e.replay")
