"""The indexer's three projections. In decode graphs they share the model's two streams.

A third stream would hold a cuBLAS workspace, and would about double the driver's memory for each graph.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.attention.dsa.dsa_indexer import DUAL_STREAM_TOKEN_THRESHOLD
from sglang.srt.layers.deep_gemm_wrapper import configure_deep_gemm_num_sms
from sglang.srt.runtime_context import get_stream, set_stream

from dsa_sglang.phases import in_decode_graph

# With more rows, MLA's down-projection is bound by math and needs every SM.
_MOST_ROWS_ON_HALF_THE_SMS = 128
_SECOND_STREAM = "dsa_plugin"


def share_stream(model: torch.nn.Module, own: torch.cuda.Stream, is_draft: bool) -> None:
    """The draft takes the target's second stream, and so its cuBLAS workspace. Their graphs run one after another.

    Its experts must move with its attention, or its graphs would take three streams.
    """
    if not is_draft:
        set_stream(_SECOND_STREAM, own)
        return
    for module in model.modules():
        if vars(module).get("alt_stream") is own:
            vars(module)["alt_stream"] = get_stream(_SECOND_STREAM)


def shares_sms(indexer: Any) -> bool:
    """Whether DeepGEMM may project the keys. Its persistent blocks hold every SM unless it is given fewer."""
    writes = indexer.prepare_index is not None
    return writes and any(weight.dtype == torch.float8_e4m3fn for weight in indexer.wk.parameters())


@contextmanager
def keys_ahead(indexer: Any, x: torch.Tensor, project_down: Callable[[], object]) -> Iterator[None]:
    """Projects the keys beside MLA's down-projection of the same input, where that leaves them SMs.

    DeepSeek's in bf16 leaves none. Join the streams before running the indexer, and again before leaving.
    """
    stream = indexer.alt_stream
    if indexer.use_dsa_indexer_fusion:
        _, indexer.early_keys = _side_by_side(stream, project_down, lambda: indexer._fused_k_weights(x))
    elif shares_sms(indexer) and len(x) <= _MOST_ROWS_ON_HALF_THE_SMS:
        with configure_deep_gemm_num_sms(indexer.half_device_sm_count):
            _, indexer.early_keys = _side_by_side(stream, project_down, lambda: _keys(indexer, x))
    try:
        yield
    finally:
        indexer.early_keys = None


def unfused(indexer: Any, x: torch.Tensor, q_lora: torch.Tensor, forward_batch: Any) -> tuple[torch.Tensor, ...]:
    """Queries, normalized keys and head gates."""
    stream, gates_of = indexer.alt_stream, indexer._project_head_gates
    if stream is None or not in_decode_graph(forward_batch) or len(x) > DUAL_STREAM_TOKEN_THRESHOLD:
        return _queries(indexer, q_lora), _keys(indexer, x), gates_of(x)
    if (keys := indexer.early_keys) is None:
        # The queries' GEMM takes every SM. With the gates before it, the keys get theirs first.
        (gates, q), keys = _side_by_side(
            stream, lambda: (gates_of(x), _queries(indexer, q_lora)), lambda: _keys(indexer, x)
        )
        _read_on_main(stream, keys)
    else:
        with configure_deep_gemm_num_sms(indexer.half_device_sm_count):
            q, gates = _side_by_side(stream, lambda: _queries(indexer, q_lora), lambda: gates_of(x))
        _read_on_main(stream, gates)
    return q, keys, gates


def finish_fused(
    indexer: Any, q_lora: torch.Tensor, positions: torch.Tensor, forward_batch: Any, layer_id: int, act_quant: Any
) -> Any:
    """The rest of SGLang's fused indexer after `keys_ahead`: it stores the keys, and returns queries and weights."""
    keys, gates = indexer.early_keys
    q, _ = _side_by_side(
        indexer.alt_stream,
        lambda: _queries(indexer, q_lora),
        lambda: indexer._fused_k_prepare_and_store(keys, positions, forward_batch, layer_id, act_quant),
    )
    torch.cuda.current_stream().wait_stream(indexer.alt_stream)
    return indexer._fused_q_quant(q, indexer._apply_ssmax_to_head_gates(gates, positions, forward_batch), positions)


def _side_by_side(stream: torch.cuda.Stream, main: Callable[[], Any], beside: Callable[[], Any]) -> tuple[Any, Any]:
    """It does not join the streams. A replay keeps to the branch that was captured first, so `main` goes first."""
    stream.wait_stream(torch.cuda.current_stream())
    result = main()
    with torch.cuda.stream(stream):
        return result, beside()


def _read_on_main(stream: torch.cuda.Stream, result: torch.Tensor) -> None:
    main = torch.cuda.current_stream()
    main.wait_stream(stream)
    # `stream` goes on to MLA's projections without waiting, and could reuse the memory too early.
    result.record_stream(main)


def _queries(indexer: Any, q_lora: torch.Tensor) -> Any:
    return indexer.wq_b(q_lora)[0].view(-1, indexer.n_heads, indexer.head_dim)


def _keys(indexer: Any, x: torch.Tensor) -> Any:
    # The norm stays stock's: FlashInfer has two kernels for it, and picks one by what is installed.
    return indexer.k_norm(indexer.wk(x)[0])
