from e2e.command_line import main
from e2e.replay.command import app

main(app, "replay")
