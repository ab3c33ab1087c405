"""`prepare_index`, `store_index_keys` and `store_fp8_kv`: checks, the custom ops and the functions."""

import functools

import torch

from dsa_plugin.backends import choose
from dsa_plugin.checks import Checks, TensorMeta, meta
from dsa_plugin.formats.index_cache import INDEX_DIM, check_index_cache, query_dtype
from dsa_plugin.formats.kv_cache import LATENT_DIM, ROPE_DIM, check_kv_cache
from dsa_plugin.prologue import reference, triton_backend
from dsa_plugin.prologue.interface import INDEX_ROPE_DIM, WRITTEN_FORMATS, IndexInputs, PrologueBackend, PrologueProblem
from dsa_plugin.registration import custom_op

BACKENDS: list[PrologueBackend] = [triton_backend, reference]


def choose_backend(requested: str, problem: PrologueProblem) -> PrologueBackend:
    return choose("prologue", BACKENDS, requested, problem)


def _check_store(
    checks: Checks, kv_cache: TensorMeta, slots: TensorMeta, keys: TensorMeta, rows: int | str, index_format: str
) -> None:
    checks.one_of("index_format", index_format, WRITTEN_FORMATS)
    check_index_cache(checks, kv_cache, index_format if index_format in WRITTEN_FORMATS else "fp8")
    checks.integers("slots", slots, rows)
    checks.tensor("keys", keys, torch.bfloat16, (rows, INDEX_DIM), dense_dims=2, vectors=True)


@functools.lru_cache(maxsize=4096)
def _check_index(
    inputs: tuple[TensorMeta, ...], kv_cache: TensorMeta, index_format: str, backend: str
) -> PrologueBackend:
    q, keys, gates, positions, cos_sin, slots = inputs
    rows, heads = q.size(0, 3, "R"), q.size(1, 3, "H")
    with Checks("prepare_index", q.device) as checks:
        checks.tensor("q", q, torch.bfloat16, (rows, heads, INDEX_DIM), dense_dims=3, vectors=True)
        checks.require(heads != 0, "q has no heads, expected at least one")
        checks.tensor("gates", gates, torch.float32, (rows, heads), dense_dims=2)
        checks.integers("positions", positions, rows)
        checks.tensor("cos_sin", cos_sin, torch.float32, ("positions", INDEX_ROPE_DIM), dense_dims=2, vectors=True)
        checks.require(0 not in cos_sin.shape, "cos_sin is empty, expected at least one position")
        _check_store(checks, kv_cache, slots, keys, rows, index_format)
    return choose_backend(backend, PrologueProblem(q.device))


@custom_op()
def _prepare_index(
    inputs: list[torch.Tensor],
    interleaved: bool,
    index_format: str,
    out: list[torch.Tensor],
    backend: str,
    use_pdl: bool,
) -> None:
    q_codes, weights, kv_cache = out
    chosen = _check_index(tuple(map(meta, inputs)), meta(kv_cache), index_format, backend)
    if len(weights):
        chosen.prepare_index(IndexInputs(*inputs), interleaved, index_format, q_codes, weights, kv_cache, use_pdl)


def prepare_index(
    q: torch.Tensor,
    keys: torch.Tensor,
    gates: torch.Tensor,
    positions: torch.Tensor,
    cos_sin: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    interleaved: bool = False,
    index_format: str = "fp8",
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Store the normalized `keys` `[R, 128]` in `slots`, and return 8-bit `q` `[R, H, 128]` and weights `[R, H]`.

    Queries and keys get RoPE on their first 64 values, then the Hadamard transform. A row of `cos_sin` holds a
    position's 32 cosines, then its sines; a position outside it takes the nearest row. RoPE pairs neighbours if
    `interleaved`, or else values 32 apart. The weights are `gates / sqrt(128 * H)` times each head's scale. A slot
    outside the cache, such as -1, is skipped.

    For `fp8` keys the queries are e4m3 under a power of two, and for `split8` keys int8.
    """
    q_codes = q.new_empty(q.shape, dtype=query_dtype(index_format))
    weights = q.new_empty(q.shape[:2], dtype=torch.float32)
    inputs = [q, keys, gates, positions, cos_sin, slots]
    _prepare_index(inputs, interleaved, index_format, [q_codes, weights, kv_cache], backend, use_pdl is not False)
    return q_codes, weights


@functools.lru_cache(maxsize=4096)
def _check_keys(
    kv_cache: TensorMeta, slots: TensorMeta, keys: TensorMeta, index_format: str, backend: str
) -> PrologueBackend:
    with Checks("store_index_keys", kv_cache.device) as checks:
        _check_store(checks, kv_cache, slots, keys, keys.size(0, 2, "R"), index_format)
    return choose_backend(backend, PrologueProblem(kv_cache.device))


@custom_op()
def _store_index_keys(
    out: torch.Tensor, slots: torch.Tensor, keys: torch.Tensor, index_format: str, backend: str, use_pdl: bool
) -> None:
    chosen = _check_keys(meta(out), meta(slots), meta(keys), index_format, backend)
    if len(slots):
        chosen.store_index_keys(out, slots, keys, index_format, use_pdl)


def store_index_keys(
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    keys: torch.Tensor,
    *,
    index_format: str = "fp8",
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> None:
    """`prepare_index`'s last step alone, for bf16 `keys` `[R, 128]` that have had RoPE and the Hadamard transform."""
    _store_index_keys(kv_cache, slots, keys, index_format, backend, use_pdl is not False)


@functools.lru_cache(maxsize=4096)
def _check_kv(
    kv_cache: TensorMeta, slots: TensorMeta, latent: TensorMeta, rope: TensorMeta, reserved_slots: int, backend: str
) -> PrologueBackend:
    rows = latent.size(0, 2, "R")
    with Checks("store_fp8_kv", kv_cache.device) as checks:
        checks.require(kv_cache.dtype.itemsize == 1, f"kv_cache.dtype is {kv_cache.dtype}, expected torch.uint8")
        check_kv_cache(checks, kv_cache)
        checks.integers("slots", slots, rows)
        checks.tensor("latent", latent, torch.bfloat16, (rows, LATENT_DIM), dense_dims=1)
        checks.tensor("rope", rope, torch.bfloat16, (rows, ROPE_DIM), dense_dims=1)
        checks.require(reserved_slots >= 0, f"reserved_slots is {reserved_slots}, expected 0 or more")
    return choose_backend(backend, PrologueProblem(kv_cache.device))


@custom_op()
def _store_fp8_kv(
    out: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    reserved_slots: int,
    backend: str,
    use_pdl: bool,
) -> None:
    chosen = _check_kv(meta(out), meta(slots), meta(latent), meta(rope), reserved_slots, backend)
    if len(slots):
        chosen.store_fp8_kv(out, slots, latent, rope, reserved_slots, use_pdl)


def store_fp8_kv(
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    latent: torch.Tensor,
    rope: torch.Tensor,
    *,
    reserved_slots: int = 0,
    backend: str = "auto",
    use_pdl: bool | None = None,
) -> None:
    """Quantize `latent` `[R, 512]` and store it, with `rope` `[R, 64]`, in `slots` of the FP8 MLA cache.

    A slot outside the cache, or among its first `reserved_slots`, is skipped.
    """
    _store_fp8_kv(kv_cache, slots, latent, rope, reserved_slots, backend, use_pdl is not False)
