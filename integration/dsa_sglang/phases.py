"""SGLang's forward modes, as the plugin groups them."""

from typing import Any

from sglang.srt.model_executor.runner import get_is_capture_mode


def is_decode_phase(mode: Any) -> bool:
    """Whether SGLang runs this forward mode on its decode kernel and the paged indexer."""
    return bool(mode.is_decode_or_idle() or mode.is_target_verify() or mode.is_draft_extend_v2())


def in_decode_graph(forward_batch: Any) -> bool:
    return is_decode_phase(forward_batch.forward_mode) and bool(get_is_capture_mode())
