"""Input checks. They see metadata only, so each op checks a signature once and caches the outcome."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

MAX_CONTEXT = 1 << 20
MAX_K = 4096
VECTOR_BYTES = 16

# An int is a required size; a name stands for any size.
Shape = Sequence[int | str]


class TensorMeta(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    device: torch.device
    misalignment: int

    def size(self, dim: int, rank: int, name: str) -> int | str:
        """A size for other tensors to match, or its name where this tensor's rank is wrong."""
        return self.shape[dim] if len(self.shape) == rank else name


def meta(tensor: torch.Tensor) -> TensorMeta:
    fields = tensor.dtype, tensor.shape, tensor.stride(), tensor.device, tensor.data_ptr() % VECTOR_BYTES
    return tuple.__new__(TensorMeta, fields)  # the generated constructor would take as long as all the rest


def optional_meta(tensor: torch.Tensor | None) -> TensorMeta | None:
    return None if tensor is None else meta(tensor)


def _fits(actual: Sequence[int], shape: Shape) -> bool:
    return len(actual) == len(shape) and all(
        isinstance(want, str) or want == got for want, got in zip(shape, actual, strict=True)
    )


def _listed(sizes: Shape) -> str:
    return f"[{', '.join(map(str, sizes))}]"


class Checks:
    """Collects every fault of a call, and raises them as one ValueError on leaving the `with` block."""

    def __init__(self, op: str, device: torch.device) -> None:
        self.op, self.device = op, device
        self.faults: list[str] = []

    def __enter__(self) -> "Checks":
        return self

    def __exit__(self, *_: object) -> None:
        if self.faults:
            raise ValueError("\n  ".join([f"{self.op}: bad input", *self.faults]))

    def require(self, holds: bool, fault: str) -> None:
        if not holds:
            self.faults.append(fault)

    def within(self, name: str, value: int, low: int, high: int) -> None:
        self.require(low <= value <= high, f"{name} is {value}, expected {low} to {high}")

    def one_of(self, name: str, value: object, choices: Sequence[object]) -> None:
        self.require(value in choices, f"{name} is {value}, expected {' or '.join(map(str, choices))}")

    def integers(self, name: str, tensor: TensorMeta, count: int | str) -> None:
        """A vector of int32 or int64, such as slots."""
        self.one_of(f"{name}.dtype", tensor.dtype, (torch.int32, torch.int64))
        self.tensor(name, tensor, tensor.dtype, (count,))

    def tensor(
        self,
        name: str,
        tensor: TensorMeta | None,
        dtype: torch.dtype,
        *shapes: Shape,
        dense_dims: int = 0,
        vectors: bool = False,
    ) -> None:
        """Check a tensor, if there is one, against any of `shapes`.

        Its last `dense_dims` dimensions must be contiguous. With `vectors`, its address and other strides must be
        multiples of 16 bytes.
        """
        if tensor is None:
            return
        self.one_of(f"{name}.dtype", tensor.dtype, [dtype])
        self.one_of(f"{name}.device", tensor.device, [self.device])
        if not any(_fits(tensor.shape, shape) for shape in shapes):
            self.faults.append(f"{name}.shape is {_listed(tensor.shape)}, expected {' or '.join(map(_listed, shapes))}")
        if 0 in tensor.shape or all(len(tensor.shape) != len(shape) for shape in shapes):
            return
        for dim, (size, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=True)):
            if size > 1 and dim >= len(tensor.shape) - dense_dims:
                self.one_of(f"{name}.stride({dim})", stride, [math.prod(tensor.shape[dim + 1 :])])
            elif size > 1 and vectors:
                step = VECTOR_BYTES // tensor.dtype.itemsize
                self.require(stride % step == 0, f"{name}.stride({dim}) is {stride}, expected a multiple of {step}")
        self.require(not (vectors and tensor.misalignment), f"{name} is not aligned to {VECTOR_BYTES} bytes")
