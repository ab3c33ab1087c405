"""`dsa-plugin compile`."""

import itertools
from collections.abc import Sequence
from typing import Annotated

import torch
import typer

from dsa_plugin.attention.hopper import BLOCK_HEADS, TILE
from dsa_plugin.attention.partition import block_head_counts
from dsa_plugin.backends import choice_refusal
from dsa_plugin.cute.cache import cache_dir
from dsa_plugin.dense import cute_dsl as dense_attention
from dsa_plugin.formats.index_cache import INDEX_FORMATS
from dsa_plugin.formats.kv_cache import DTYPES, TOKEN_BYTES
from dsa_plugin.logits import cute_dsl as logits
from dsa_plugin.logits.windowed import GROUP, PAGE_SIZE
from dsa_plugin.plan import ModelShape, Plan


def _require(what: str, values: Sequence[object], served: Sequence[object]) -> None:
    for value in values:
        if refusal := choice_refusal(what, value, served):
            raise typer.BadParameter(f"the logits kernel {refusal}")


def compile_kernels(
    index_heads: Annotated[list[int], typer.Option(help="Heads of the indexer.")] = [32, 64],  # noqa: B006
    next_n: Annotated[list[int], typer.Option(help="Query tokens a request.")] = [*range(1, 9)],  # noqa: B006
    page_size: Annotated[list[int], typer.Option(help="Tokens a page of the index cache.")] = [64],  # noqa: B006
    heads: Annotated[int, typer.Option(min=1, help="Most attention heads on a rank.")] = 128,
    index_format: Annotated[list[str], typer.Option(help="Of the index cache.")] = [*INDEX_FORMATS],  # noqa: B006
    library: Annotated[
        bool, typer.Option("--library", help="Also those of mla_decode and fp8_mqa_logits, which no server calls.")
    ] = False,
) -> None:
    """Fill the kernel cache; no GPU is needed. Options can be repeated, and the defaults cover any SGLang server."""
    _require("heads", index_heads, logits.HEADS)
    _require("next_n", next_n, range(1, logits.MAX_NEXT_N + 1))
    _require("page size", page_size, logits.PAGE_SIZES)
    _require("index format", index_format, INDEX_FORMATS)
    sizes = block_head_counts(heads)
    shapes = [
        ModelShape(indexer, size, kv_format=kv_format, next_ns=tuple(next_n), page_size=page, prefill=True)
        for indexer, size, kv_format, page in itertools.product(index_heads, sizes, TOKEN_BYTES, page_size)
    ]
    backends, limit = (logits.NAME,) * 3, logits.MAX_NEXT_N
    plans = [Plan(shape, *backends, True, limit, keys, limit) for shape in shapes for keys in index_format]
    needs = [plan.kernels() for plan in plans]
    if library:
        needs += [
            [logits.kernel(size, GROUP, PAGE_SIZE, torch.float32, "fp8", "fp8", "windowed") for size in logits.HEADS]
        ]
        dense_heads = (*BLOCK_HEADS, 2 * BLOCK_HEADS[-1])
        needs += [dense_attention.kernels(kv_format, count, TILE) for kv_format in DTYPES for count in dense_heads]
    kernels = {kernel.name: kernel for needed in needs for kernel in needed}
    for kernel in kernels.values():
        try:
            typer.echo(f"{'compiled' if kernel.ensure() else 'cached  '} {kernel.name}")
        except RuntimeError as error:
            raise SystemExit(str(error)) from error
    typer.echo(f"{len(kernels)} kernels in {cache_dir()}")
