"""The `dsa-plugin` command."""

import typer

from dsa_plugin.cli.bench import bench
from dsa_plugin.cli.compile import compile_kernels
from dsa_plugin.cli.demo import demo
from dsa_plugin.cli.doctor import doctor

app = typer.Typer(
    help="DeepSeek Sparse Attention kernels for Hopper.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo)
app.command()(doctor)
app.command("compile")(compile_kernels)
app.command()(bench)
