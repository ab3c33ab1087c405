"""Choosing a backend: each one says why it cannot serve a problem, and the first that can is taken."""

import functools
import importlib.metadata
import importlib.util
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch.torch_version import TorchVersion

logger = logging.getLogger(__name__)


class Caveat(str):
    """A refusal that holds only under `auto`: the backend serves the problem for a caller who names it."""


NOT_RUN = Caveat("has not run on such a GPU yet, so it serves only when named")


class Backend(Protocol):
    """A module beside its stage's op. The stage defines the problem type and the arguments of `run`."""

    NAME: str

    def refusal(self, problem: Any) -> str | None: ...


AnyBackend = TypeVar("AnyBackend", bound=Backend)


def first_able(
    stage: str, backends: Sequence[AnyBackend], requested: str, problem: Any, faults: Mapping[str, str] | None = None
) -> AnyBackend:
    """`backends` are in order of preference, and end with the reference, which serves everything.

    `faults` says, by name, why a backend may not be used although it takes the problem.
    """
    by_name = {backend.NAME: backend for backend in backends}
    if requested == "auto":
        return next(backend for backend in backends if objection(backend, problem, faults) is None)
    if requested not in by_name:
        raise ValueError(f"unknown {stage} backend {requested!r}: expected one of auto, {', '.join(by_name)}")
    if reason := bar(by_name[requested], problem, faults):
        able = next(backend.NAME for backend in backends if not bar(backend, problem, faults))
        raise ValueError(f"{stage} backend {requested} {reason}; {able} can serve this call")
    return by_name[requested]


def choose(stage: str, backends: Sequence[AnyBackend], requested: str, problem: Any) -> AnyBackend:
    """For a call that is about to run. It warns if `auto` leaves a GPU with the reference."""
    chosen = first_able(stage, backends, requested, problem)
    if requested == "auto" and chosen is backends[-1] and problem.device.type == "cuda":
        _warn_of_reference(stage, "; ".join(f"{other.NAME} {other.refusal(problem)}" for other in backends[:-1]))
    return chosen


def objection(backend: Backend, problem: Any, faults: Mapping[str, str] | None) -> str | None:
    return (faults or {}).get(backend.NAME) or backend.refusal(problem)


def bar(backend: Backend, problem: Any, faults: Mapping[str, str] | None) -> str | None:
    """An objection that holds even for a caller who names the backend."""
    return None if isinstance(reason := objection(backend, problem, faults), Caveat) else reason


@functools.cache
def _warn_of_reference(stage: str, reasons: str) -> None:
    logger.warning("%s runs on the slow torch reference: %s", stage, reasons)


def capability(device: torch.device) -> tuple[int, int] | None:
    """Of an NVIDIA GPU. Under ROCm, AMD's GPUs pose as `cuda` devices with capabilities of their own."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else None


def gpu_refusal(device: torch.device, wanted: str, serves: Callable[[tuple[int, int]], bool]) -> str | None:
    if (found := capability(device)) is None:
        return f"needs {wanted}, not {'an AMD GPU' if device.type == 'cuda' else device.type}"
    return None if serves(found) else f"needs {wanted}, not compute capability {found[0]}.{found[1]}"


def hopper_refusal(device: torch.device) -> str | None:
    return gpu_refusal(device, "a Hopper GPU", lambda found: found[0] == 9)


def choice_refusal(what: str, value: object, served: Sequence[object]) -> str | None:
    return None if value in served else f"takes {what} {', '.join(map(str, served))}, not {value}"


def package_refusal(module: str, package: str, oldest: str) -> str | None:
    """Imports nothing. A copy that pip did not install has no version to check, and is taken on trust."""
    if importlib.util.find_spec(module) is None:
        return f"needs the {package} package, {oldest} or later"
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
    return None if TorchVersion(found) >= oldest else f"needs the {package} package, {oldest} or later, not {found}"


@functools.cache
def sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
