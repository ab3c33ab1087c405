"""What attention-TP ranks settle together. They hold different heads of the same tokens, so they must pick alike."""

import logging
from collections.abc import Collection
from typing import Any

import torch
from sglang.srt.runtime_context import get_parallel

from dsa_plugin import self_check
from dsa_plugin.config import DSAConfig
from dsa_plugin.plan import Faults, ModelShape, Plan
from dsa_plugin.selection.sharding import Sharding
from dsa_sglang.takeover import Takeover

logger = logging.getLogger(__name__)


def agree(takeover: Takeover) -> Takeover:
    decisions = _gather(takeover)
    if different := [decision for decision in decisions if decision != decisions[0]]:
        return Takeover.nothing(f"attention-TP ranks disagree: [{decisions[0]}] and [{different[0]}]")
    return takeover


def checked_plan(
    config: DSAConfig, shape: ModelShape, device: torch.device, stages: Collection[str]
) -> tuple[Plan, Faults]:
    """A plan that passed its self-check on every rank. If one rank cannot go on, they all stop with its reason."""
    try:
        return self_check.checked_plan(config, shape, device, stages, _gather_or_stop)
    except ValueError as error:  # a named backend has failed
        reason = str(error)
    except Exception as error:
        logger.exception("dsa-plugin: the kernels did not load")
        reason = f"the kernels did not load: {error!r}"
    # The other ranks may be waiting for this round's faults.
    _gather(reason)
    raise SystemExit(f"dsa-plugin: {reason}")


def sharding() -> Sharding:
    """SGLang records this all-gather in its own graphs, and runs the indexer on the stream of its other collectives.

    The group's `all_gatherv` would need no equal shares, but it needs PyNCCL, which 0.5.23's subgroups may lack.
    """
    group = get_parallel().attn_tp_group
    return Sharding(group.rank_in_group, group.world_size, group.all_gather_into_tensor)


def _gather_or_stop(faults: Faults) -> list[Faults]:
    findings = _gather(faults)
    for finding in findings:
        if isinstance(finding, str):
            raise SystemExit(f"dsa-plugin: {finding}")
    return findings


def _gather(value: Any) -> list[Any]:
    parallel = get_parallel()
    return list(parallel.attn_tp_group.all_gather_object(value)) if parallel.attn_tp_size > 1 else [value]
