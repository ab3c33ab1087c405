"""How `e2e.decode_time` reads a graph's kernels."""

from e2e.layer_time import LayerTime, middle_layer_time
from e2e.server import GpuEvent

# Starts and durations. A GEMM runs beside the logits' start, and the merge starts before attention ends.
LAYER = [
    ("FusedAddRMSNormKernel", 0, 3),
    ("fast_hadamard_transform_kernel", 10, 2),
    ("gemm", 18, 6),
    ("sm90_fp8_paged_mqa_logits", 20, 7),
    ("fused_rope_kernel", 23, 2),
    ("topk_main_kernel", 27, 6),
    ("set_mla_kv_buffer_kernel", 34, 1),
    ("flash_fwd_splitkv_mla_fp8_sparse_kernel", 36, 10),
    ("flash_fwd_mla_combine_kernel", 42, 8),
    ("elementwise_kernel", 51, 5),
    ("FusedAddRMSNormKernel", 60, 3),
]


def test_only_the_middle_layer_counts_and_overlaps_count_once():
    graph = [
        GpuEvent(name, offset + start * pace, duration * pace, stream=0)
        for offset, pace in [(0, 2), (200, 1), (400, 3)]
        for name, start, duration in LAYER
    ]
    assert middle_layer_time(graph) == LayerTime(span=30, others=6, small=5, from_norm=47)
