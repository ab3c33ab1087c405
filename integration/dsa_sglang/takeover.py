"""Which stages the plugin runs in this process, and why the others stay on stock."""

import dataclasses
import functools
import logging
from dataclasses import dataclass
from typing import Self

from dsa_plugin.config import DSAConfig

logger = logging.getLogger("dsa_plugin")

SELECTION_FIELDS = ("logits_backend", "topk_backend", "max_native_next_n", "index_format", "shard_indexer_rows")
ATTENTION_FIELDS = ("attention_backend",)


def requests(config: DSAConfig, fields: tuple[str, ...]) -> list[str]:
    """Those of `fields` that the user has set, with their values."""
    return [f"{name}={value}" for name in fields if (value := getattr(config, name)) != getattr(DSAConfig, name)]


@dataclass(frozen=True)
class Stock:
    """Stands where a stage's kernel would: SGLang keeps the stage."""

    reason: str

    def __str__(self) -> str:
        return f"stock ({self.reason})"


_WITH_ITS_STAGE = Stock("so is the stage that it feeds")


@dataclass(frozen=True)
class Takeover:
    """Logits and top-k go together, as "selection": both are the plugin's or both are stock."""

    logits: str | Stock
    topk: str | Stock
    attention: str | Stock
    index_writer: str | Stock = _WITH_ITS_STAGE
    kv_writer: str | Stock = _WITH_ITS_STAGE
    # MLA's query projections, RoPE and KV write.
    projections: str | Stock = _WITH_ITS_STAGE
    index_format: str = "fp8"
    # Why stock keeps, in prefill, a stage that is the plugin's in the other phases.
    why_not_prefill_selection: str | None = None
    why_not_prefill_attention: str | None = None
    # Part of what ranks agree on: one that gathered picks alone would hang.
    shards_rows: bool = False
    shadowed: bool = False
    # Backends that failed their self-check, and how.
    passed_over: tuple[str, ...] = ()

    @classmethod
    def nothing(cls, reason: str) -> Self:
        return cls(Stock(reason), Stock(reason), Stock(reason))

    def leaving(self, why_not_selection: str | None, why_not_attention: str | None) -> Self:
        """Hands back each stage that has a reason."""
        return dataclasses.replace(
            self,
            logits=Stock(why_not_selection) if why_not_selection else self.logits,
            topk=Stock(why_not_selection) if why_not_selection else self.topk,
            attention=Stock(why_not_attention) if why_not_attention else self.attention,
        )

    @property
    def stages(self) -> list[str]:
        """The plugin's, by the library's names."""
        return ["logits", "top-k"] * self.selects + ["attention"] * self.attends

    @property
    def selects(self) -> bool:
        return not isinstance(self.logits, Stock)

    @property
    def attends(self) -> bool:
        return not isinstance(self.attention, Stock)

    @property
    def selects_in_prefill(self) -> bool:
        return self.selects and not self.why_not_prefill_selection

    @property
    def attends_in_prefill(self) -> bool:
        return self.attends and not self.why_not_prefill_attention

    def require(self, config: DSAConfig) -> None:
        """Stops the process if `config` sets anything for a stage that stays on stock."""
        for kernel, fields in ((self.logits, SELECTION_FIELDS), (self.attention, ATTENTION_FIELDS)):
            if isinstance(kernel, Stock) and (asked := requests(config, fields)):
                reason = kernel.reason + self._failures()
                raise SystemExit(f"dsa-plugin: cannot serve {', '.join(asked)}: {reason}")
        if config.shadow and not self.stages:
            raise SystemExit(f"dsa-plugin: cannot serve shadow=True: {self}")

    def announce(self) -> None:
        _log_once(logging.INFO if self.stages and not self.passed_over else logging.WARNING, f"dsa-plugin: {self}")

    def __str__(self) -> str:
        if self.logits == self.attention and not self.attends:
            return f"every stage is {self.attention}{self._failures()}"
        sharding = "; indexer rows: sharded over attention-TP ranks" if self.shards_rows else ""
        shadow = "; shadow: stock runs beside the plugin" if self.shadowed else ""
        return (
            f"decode, verify and draft: logits={self.logits}, top-k={self.topk}, attention={self.attention}; "
            f"index writer={self.index_writer}, KV writer={self.kv_writer}, projections={self.projections}; "
            f"prefill: {self._prefill()}{sharding}{shadow}{self._failures()}"
        )

    def _prefill(self) -> str:
        prefill = self.leaving(self.why_not_prefill_selection, self.why_not_prefill_attention)
        keys = "" if self.index_format == "fp8" else f"; index format={self.index_format}"
        return f"logits={prefill.logits}, top-k={prefill.topk}, attention={prefill.attention}{keys}"

    def _failures(self) -> str:
        return "".join(f"; {failure}" for failure in self.passed_over)


@functools.cache  # The target's and the draft's backends usually decide alike.
def _log_once(level: int, line: str) -> None:
    logger.log(level, line)
