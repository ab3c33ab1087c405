from e2e.command_line import main
from e2e.soak.command import app

main(app, "soak")
