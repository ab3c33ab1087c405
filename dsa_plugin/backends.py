"""Choosing a backend: each one says why it cannot serve a problem, and the first that can is taken."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import torch

logger = logging.getLogger(__name__)


class Backend(Protocol):
    """A module beside its stage's op. The stage defines the problem type and the arguments of `run`."""

    NAME: str

    def refusal(self, problem: Any) -> str | None: ...


AnyBackend = TypeVar("AnyBackend", bound=Backend)


def choose(stage: str, backends: Sequence[AnyBackend], requested: str, problem: Any) -> AnyBackend:
    """`backends` are in order of preference, and end with the reference, which serves everything."""
    names = [backend.NAME for backend in backends]
    if requested not in ("auto", *names):
        raise ValueError(f"unknown {stage} backend {requested!r}: expected one of auto, {', '.join(names)}")
    refusals: dict[str, str] = {}
    for backend in backends:
        if requested in ("auto", backend.NAME):
            reason = backend.refusal(problem)
            if reason is None:
                if backend is backends[-1] and refusals and problem.device.type == "cuda":
                    _warn_of_reference(stage, "; ".join(f"{name} {why}" for name, why in refusals.items()))
                return backend
            refusals[backend.NAME] = reason
    able = next(backend.NAME for backend in backends if backend.refusal(problem) is None)
    raise ValueError(f"{stage} backend {requested} {refusals[requested]}; {able} can serve this call")


@functools.cache
def _warn_of_reference(stage: str, reasons: str) -> None:
    logger.warning("%s runs on the slow torch reference: %s", stage, reasons)


def hopper_refusal(device: torch.device) -> str | None:
    if device.type != "cuda":
        return f"needs a Hopper GPU, not {device.type}"
    major, minor = torch.cuda.get_device_capability(device)
    return None if major == 9 else f"needs a Hopper GPU (compute capability 9.0), not {major}.{minor}"


def choice_refusal(what: str, value: int, served: Sequence[int]) -> str | None:
    return None if value in served else f"takes {what} {', '.join(map(str, served))}, not {value}"


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
