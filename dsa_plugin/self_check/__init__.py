"""At start-up, each chosen backend shows on this GPU that it agrees with the reference."""

import functools
import logging
import textwrap
from collections.abc import Callable, Collection, Sequence

import torch

from dsa_plugin.config import DSAConfig
from dsa_plugin.plan import Faults, ModelShape, Plan, make_plan
from dsa_plugin.self_check.trials import TRIALS

logger = logging.getLogger(__name__)

# Gives every rank's value to every rank, as `all_gather_object` does.
Gather = Callable[[Faults], Sequence[Faults]]


@functools.cache
def fault_of(stage: str, plan: Plan, device: torch.device) -> str | None:
    """What is wrong with the plan's backend for `stage`. Running it also compiles what the model will need of it."""
    if plan.backends[stage] == "torch":
        return None
    try:
        mismatch = TRIALS[stage](plan, device, torch.Generator().manual_seed(0))
    except Exception as error:  # such as a kernel that does not compile or launch on this GPU
        logger.exception("%s backend %s raised in its self-check", stage, plan.backends[stage])
        mismatch = f"it raised {type(error).__name__}: {textwrap.shorten(str(error), 200)}"
    return mismatch and f"failed its self-check ({mismatch})"


def checked_plan(
    config: DSAConfig,
    shape: ModelShape,
    device: torch.device | str,
    stages: Collection[str] = tuple(TRIALS),
    gather: Gather = lambda faults: [faults],
) -> tuple[Plan, Faults]:
    """A plan, with its kernels loaded, whose `stages` passed on every rank; and the backends that failed on any.

    All ranks see the same faults, so they gather equally often. `auto` moves on from a backend that fails, and a named
    one raises ValueError.
    """
    device = torch.device(device)
    faults: dict[str, dict[str, str]] = {}
    while True:
        plan = make_plan(config, shape, device, faults)
        plan.load_kernels()
        found = {stage: {plan.backends[stage]: fault} for stage in stages if (fault := fault_of(stage, plan, device))}
        ranks = gather(found)
        if not any(ranks):
            return plan, faults
        for rank, theirs in enumerate(ranks):
            for stage, by_backend in theirs.items():
                for backend, fault in by_backend.items():
                    reason = fault + (f" on rank {rank}" if len(ranks) > 1 else "")
                    if faults.setdefault(stage, {}).setdefault(backend, reason) == reason:
                        logger.warning("dsa-plugin: %s backend %s %s", stage, backend, reason)
