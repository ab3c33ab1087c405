"""`mla_decode`: checks, the custom op and the public function."""

import functools

import torch

from dsa_plugin.backends import choose
from dsa_plugin.checks import MAX_CONTEXT, Checks, TensorMeta, meta
from dsa_plugin.dense import cute_dsl, reference, triton_backend
from dsa_plugin.dense.interface import MAX_QUERY_TOKENS, DenseBackend, DenseProblem
from dsa_plugin.formats.kv_cache import DTYPES, LATENT_DIM, QK_DIM, check_kv_cache
from dsa_plugin.registration import custom_op

BACKENDS: list[DenseBackend] = [cute_dsl, triton_backend, reference]


@functools.lru_cache(maxsize=4096)
def _prepare(
    q: TensorMeta, kv_cache: TensorMeta, context_lens: TensorMeta, block_table: TensorMeta, backend: str
) -> DenseBackend:
    batch, next_n = q.size(0, 4, "B"), q.size(1, 4, "n")
    page_size, pages = kv_cache.size(1, 4, "page_size"), block_table.size(1, 2, "pages")
    with Checks("mla_decode", q.device) as checks:
        # The RoPE part of an FP8 token is bf16.
        q_dtype = torch.float16 if kv_cache.dtype == torch.float16 else torch.bfloat16
        checks.tensor("q", q, q_dtype, (batch, next_n, "H", QK_DIM), dense_dims=1, vectors=True)
        check_kv_cache(checks, kv_cache, DTYPES, ("pages", "page_size"))
        checks.tensor("context_lens", context_lens, torch.int32, (batch,), (batch, next_n))
        checks.tensor("block_table", block_table, torch.int32, (batch, "pages"), dense_dims=1)
        if isinstance(next_n, int):
            checks.within("next_n", next_n, 1, MAX_QUERY_TOKENS)
        if isinstance(page_size, int) and isinstance(pages, int):
            checks.within("the tokens in a row of block_table", pages * page_size, 1, MAX_CONTEXT)
    return choose("dense attention", BACKENDS, backend, DenseProblem(q.device))


def _new_output(q: torch.Tensor, *_: object) -> torch.Tensor:
    return q.new_empty(*q.shape[:-1], LATENT_DIM)


@custom_op(_new_output)
def _mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    backend: str,
    use_pdl: bool,
) -> torch.Tensor:
    chosen, out = _prepare(meta(q), meta(kv_cache), meta(context_lens), meta(block_table), backend), _new_output(q)
    if out.numel():
        chosen.run(q, kv_cache, context_lens, block_table, softmax_scale, out, use_pdl)
    return out


def mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float,
    *,
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """Attend from `q` `[B, n, H, 576]` to every token that each row sees: `[B, n, H, 512]`.

    `kv_cache` is `[pages, page_size, 1, width]`. `q` and the result are fp16 with an fp16 cache, and otherwise bf16.
    A row that sees no token gives zeros.
    """
    return _mla_decode(q, kv_cache, context_lens, block_table, softmax_scale, backend, use_pdl is not False)
