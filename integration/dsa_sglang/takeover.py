"""Which stages the plugin runs in this process, and why the others stay on stock."""

import functools
import logging
from dataclasses import dataclass
from typing import Self

from dsa_plugin.config import DSAConfig

logger = logging.getLogger("dsa_plugin")

_SELECTION_FIELDS = ("logits_backend", "topk_backend", "max_native_next_n")
_ATTENTION_FIELDS = ("attention_backend",)


@dataclass(frozen=True)
class Stock:
    """Stands where a stage's kernel would: SGLang keeps the stage."""

    reason: str

    def __str__(self) -> str:
        return f"stock ({self.reason})"


@dataclass(frozen=True)
class Takeover:
    """Logits and top-k go together, as "selection": both are the plugin's or both are stock."""

    logits: str | Stock
    topk: str | Stock
    attention: str | Stock
    index_writer: str | Stock
    kv_writer: str | Stock
    # MLA's query projections, RoPE and KV write.
    projections: str | Stock
    # Row counts at which stock's attention kernel is the faster one.
    stock_attention_rows: frozenset[int] = frozenset()

    @classmethod
    def nothing(cls, reason: str) -> Self:
        stock = Stock(reason)
        return cls(stock, stock, stock, stock, stock, stock)

    @property
    def selects(self) -> bool:
        return not isinstance(self.logits, Stock)

    @property
    def attends(self) -> bool:
        return not isinstance(self.attention, Stock)

    def require(self, config: DSAConfig) -> None:
        """Stops the process if `config` sets anything for a stage that stays on stock."""
        default = DSAConfig()
        for kernel, fields in ((self.logits, _SELECTION_FIELDS), (self.attention, _ATTENTION_FIELDS)):
            asked = [f"{name}={value}" for name in fields if (value := getattr(config, name)) != getattr(default, name)]
            if asked and isinstance(kernel, Stock):
                raise SystemExit(f"dsa-plugin: cannot serve {', '.join(asked)}: {kernel.reason}")

    def announce(self) -> None:
        _log_once(logging.INFO if self.selects or self.attends else logging.WARNING, f"dsa-plugin: {self}")

    def __str__(self) -> str:
        if self.logits == self.attention and not self.attends:
            return f"every stage is {self.attention}"
        attention = str(self.attention)
        if rows := self.stock_attention_rows:
            attention += f" (stock at {len(rows)} row counts from {min(rows)} to {max(rows)}, where it is faster)"
        return (
            f"decode, verify and draft: logits={self.logits}, top-k={self.topk}, attention={attention}; "
            f"index writer={self.index_writer}, KV writer={self.kv_writer}, projections={self.projections}; "
            f"prefill: {Stock('the plugin has no prefill kernels')}"
        )


@functools.cache  # The target's and the draft's backends usually decide alike.
def _log_once(level: int, line: str) -> None:
    logger.log(level, line)
