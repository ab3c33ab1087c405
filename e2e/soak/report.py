"""What a finished soak has found."""

from dataclasses import dataclass

from e2e.soak.client import Event
from e2e.soak.ledger import Ledger
from e2e.soak.resources import Reading, compile_faults, growth_faults, memory_series


@dataclass(frozen=True)
class Report:
    start_up_line: str
    seconds: float
    ledger: Ledger
    at_start: Reading
    readings: list[Reading]  # After the warm-up, and after each stretch of traffic.
    differences: dict[Event, float]
    tolerance: float

    def faults(self) -> list[str]:
        missing = [f"no request {event}" for event in Event if not self.ledger.counts[event]]
        disagreements = [
            f"disagreement with stock: {difference:.3f} for a request that {event}, over {self.tolerance}"
            for event, difference in self.differences.items()
            if difference >= self.tolerance
        ]
        compiles = compile_faults(self.at_start, self.readings[-1])
        return missing + disagreements + compiles + growth_faults(memory_series(self.readings))

    def text(self) -> str:
        lines = [f"Plugin: {self.start_up_line}", f"Requests in {self.seconds:.0f} s after warm-up:"]
        for event in Event:
            line = f"{self.ledger.counts[event]:8} {event}"
            if event in self.differences:
                line += f"; {len(self.ledger.samples[event])} sampled, within {self.differences[event]:.3f} of stock"
            lines.append(line)
        kinds = [kernel.split()[0] for kernel in self.at_start.kernels]
        later = len(self.readings[-1].kernels - self.at_start.kernels)
        lines.append(f"Kernels: {kinds.count('CuTe')} CuTe and {kinds.count('Triton')} Triton at start, {later} later")
        lines.append("MiB after warm-up, and after each stretch:")
        for name, sizes in memory_series(self.readings).items():
            lines.append("".join(f"{size:8.0f}" for size in sizes) + f"  {name}")
        return "\n".join([*lines, ""])
