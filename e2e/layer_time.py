"""Where one layer's time goes, from the kernels of a decode graph."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from e2e.server import GpuEvent

_INPUT_NORM = re.compile(r"add_?rms_?norm", re.IGNORECASE)
_LOGITS = re.compile(r"fp8_paged_mqa_logits|dsa_paged_logits")
_TOPK = re.compile(r"topk")
_ATTENTION = re.compile(r"flash_fwd|dsa_sparse_mla|dsa_merge")
# The indexer's norm, both RoPEs, Hadamard, quantization, scaling, the cache writes, and the copies that shape Q.
_SMALL = re.compile(
    r"layernorm|rope|hadamard|indexer|quant|triton_poi|set_mla_kv|concat_mla|elementwise|memcpy"
    r"|dsa_prepare_index|dsa_store_fp8_kv",
    re.IGNORECASE,
)


class LayerTime(NamedTuple):
    """Microseconds."""

    span: float  # From the logits' start to attention's end.
    others: float  # How much of the span has a kernel running that is none of the three stages.
    small: float  # The sum of the small kernels' durations.
    from_norm: float  # From the end of the layer's input norm to attention's end.


def middle_layer_time(graph: Sequence[GpuEvent]) -> LayerTime:
    """Of the middle one among the layers that run an indexer. `graph` is in order of time."""
    scans = [node for node in graph if _LOGITS.search(node.name)]
    start = scans[len(scans) // 2].start_us
    norms = [node for node in graph if _INPUT_NORM.search(node.name)]
    before = [norm for norm in norms if norm.start_us < start][-1]
    after = next(norm for norm in norms if norm.start_us > start)
    layer = [node for node in graph if before.start_us < node.start_us < after.start_us]
    attention = [node for node in layer if _ATTENTION.search(node.name)]
    end = max(node.end_us for node in attention)
    stages = _LOGITS, _TOPK, _ATTENTION
    others = [
        node
        for node in layer
        if node.start_us < attention[0].start_us and not any(stage.search(node.name) for stage in stages)
    ]
    small = sum(node.duration_us for node in others if _SMALL.search(node.name))
    return LayerTime(end - start, _busy_time(others, start), small, end - before.end_us)


def _busy_time(nodes: Sequence[GpuEvent], since: float) -> float:
    busy = 0.0
    for node in nodes:
        busy += max(node.end_us - max(node.start_us, since), 0)
        since = max(since, node.end_us)
    return busy
