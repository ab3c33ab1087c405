"""The one source of settings. Server flags and `DSA_PLUGIN_*` variables are derived from its fields."""

import os
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self

ENV_PREFIX = "DSA_PLUGIN_"
CACHE_DIR_VARIABLE = f"{ENV_PREFIX}CACHE_DIR"
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}


def _setting(default: Any, kind: type, help: str, choices: tuple[str, ...] = ()) -> Any:
    return field(default=default, metadata={"type": kind, "help": help} | ({"choices": choices} if choices else {}))


def variable(setting: Field[Any]) -> str:
    return ENV_PREFIX + setting.name.upper()


def _parse(setting: Field[Any], text: str) -> Any:
    """Text that is not of the setting's type passes through, for the constructor to report."""
    if setting.metadata["type"] is bool:
        return _BOOLEANS.get(text.lower(), text)
    return int(text) if setting.metadata["type"] is int and text.isdecimal() else text


def _unmet_expectation(setting: Field[Any], value: Any) -> str | None:
    if value is None and setting.default is None:
        return None
    if setting.metadata["type"] is bool:
        return None if isinstance(value, bool) else "true or false"
    if setting.metadata["type"] is int:
        return None if type(value) is int and value > 0 else "a positive integer"
    return None if value in setting.metadata["choices"] else f"one of {', '.join(setting.metadata['choices'])}"


@dataclass(frozen=True)
class DSAConfig:
    enabled: bool = _setting(True, bool, "Serve DSA models on the plugin; false leaves SGLang untouched.")
    logits_backend: str = _setting(
        "auto", str, "Indexer logits kernel.", ("auto", "cute_dsl", "deep_gemm", "triton", "torch")
    )
    topk_backend: str = _setting("auto", str, "Top-k kernel.", ("auto", "cute_dsl", "triton", "flashinfer", "torch"))
    attention_backend: str = _setting(
        "auto", str, "Sparse MLA kernel.", ("auto", "cute_dsl", "triton", "flashinfer", "torch")
    )
    use_cute_dsl_indexer_logits: bool | None = _setting(
        None, bool, "Alias: true sets the logits backend to cute_dsl, false to deep_gemm."
    )
    index_format: str = _setting("fp8", str, "Format of the indexer's key cache.", ("fp8", "mxfp4", "split8"))
    max_native_next_n: int | None = _setting(
        None, int, "Most draft tokens scored in one pass over the keys. Default: the backend's limit."
    )
    use_pdl: bool | None = _setting(None, bool, "Programmatic dependent launch. Default: on where the GPU has it.")
    shard_indexer_rows: bool = _setting(
        False, bool, "Divide the indexer's logits and top-k among the attention-TP ranks, and gather the picks."
    )
    shadow: bool = _setting(
        False, bool, "Run stock's selection and attention too, and log how they differ. Slow; needs CUDA graphs off."
    )

    def __post_init__(self) -> None:
        faults = [
            f"{setting.name} is {getattr(self, setting.name)!r}, expected {expected}"
            for setting in fields(self)
            if (expected := _unmet_expectation(setting, getattr(self, setting.name)))
        ]
        if faults:
            raise ValueError("; ".join(faults))
        if self.use_cute_dsl_indexer_logits is not None:
            implied = "cute_dsl" if self.use_cute_dsl_indexer_logits else "deep_gemm"
            if self.logits_backend not in ("auto", implied):
                raise ValueError(
                    f"use_cute_dsl_indexer_logits={self.use_cute_dsl_indexer_logits} means logits_backend={implied}, "
                    f"which conflicts with logits_backend={self.logits_backend}: set only one"
                )
            object.__setattr__(self, "logits_backend", implied)

    @classmethod
    def from_env(cls, environ: Mapping[str, str] = os.environ) -> Self:
        settings = {variable(setting): setting for setting in fields(cls)}
        known = [*settings, CACHE_DIR_VARIABLE]
        if unknown := [name for name in environ if name.startswith(ENV_PREFIX) and name not in known]:
            raise ValueError(f"unknown variable {', '.join(unknown)}: expected one of {', '.join(known)}")
        return cls(**{s.name: _parse(s, environ[name]) for name, s in settings.items() if environ.get(name)})

    def to_env(self) -> dict[str, str]:
        """Every variable, an unset field as an empty one, so that the result overrides an older environment."""
        values = {variable(setting): getattr(self, setting.name) for setting in fields(self)}
        return {name: "" if value is None else str(value).lower() for name, value in values.items()}
