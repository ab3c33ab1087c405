from dsa_plugin.cli import app

app(prog_name="dsa-plugin")
