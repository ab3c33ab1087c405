"""`sparse_mla`: checks, the custom op and the public function."""

import functools

import torch

from dsa_plugin.attention import cute_dsl, flashinfer, reference, triton_backend
from dsa_plugin.attention.interface import AttentionBackend, AttentionProblem
from dsa_plugin.backends import choose
from dsa_plugin.checks import MAX_K, Checks, TensorMeta, meta, optional_meta
from dsa_plugin.formats.kv_cache import LATENT_DIM, QK_DIM, ROPE_DIM, check_kv_cache, kv_format_of
from dsa_plugin.registration import custom_op

BACKENDS: list[AttentionBackend] = [cute_dsl, triton_backend, flashinfer, reference]


def choose_backend(requested: str, problem: AttentionProblem) -> AttentionBackend:
    return choose("attention", BACKENDS, requested, problem)


@functools.lru_cache(maxsize=4096)
def _prepare(
    q: TensorMeta, q_rope: TensorMeta | None, kv_cache: TensorMeta, indices: TensorMeta, out: TensorMeta, backend: str
) -> AttentionBackend:
    rows, heads, k = q.size(0, 3, "R"), q.size(1, 3, "H"), indices.size(1, 2, "k")
    with Checks("sparse_mla", q.device) as checks:
        parts = [("q[0]", q, LATENT_DIM), ("q[1]", q_rope, ROPE_DIM)] if q_rope else [("q", q, QK_DIM)]
        for name, tensor, width in [*parts, ("out", out, LATENT_DIM)]:
            checks.tensor(name, tensor, torch.bfloat16, (rows, heads, width), dense_dims=1, vectors=True)
        check_kv_cache(checks, kv_cache)
        checks.tensor("indices", indices, torch.int32, (rows, k), dense_dims=1)
        if isinstance(k, int):
            checks.within("indices.shape[1]", k, 1, MAX_K)
    return choose_backend(backend, AttentionProblem(q.device, kv_format_of(kv_cache.dtype), int(heads), int(k)))


@custom_op()
def _sparse_mla(
    q: torch.Tensor,
    q_rope: torch.Tensor | None,
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
    backend: str,
    use_pdl: bool,
) -> None:
    chosen = _prepare(meta(q), optional_meta(q_rope), meta(kv_cache), meta(indices), meta(out), backend)
    if out.numel():
        chosen.run(q, q if q_rope is None else q_rope, kv_cache, indices, softmax_scale, out, use_pdl)


def sparse_mla(
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    kv_cache: torch.Tensor,
    indices: torch.Tensor,
    softmax_scale: float,
    *,
    out: torch.Tensor | None = None,
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> torch.Tensor:
    """Attend from `q` `[R, H, 576]`, or its 512 and 64 parts, to the cache slots `indices`: bf16 `[R, H, 512]`.

    An index outside the cache, such as -1, is no pick. A row with no picks gives zeros.
    """
    first, rope = (q, None) if isinstance(q, torch.Tensor) else q
    if out is None:
        out = first.new_empty((*first.shape[:2], LATENT_DIM), dtype=torch.bfloat16)
    _sparse_mla(first, rope, kv_cache, indices, softmax_scale, out, backend, use_pdl is not False)
    return out
