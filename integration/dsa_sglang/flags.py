"""Server flags for `DSAConfig`'s fields. They travel as `DSA_PLUGIN_*` variables, which every scheduler inherits."""

import argparse
import dataclasses
import os
from typing import Any

from dsa_plugin.config import ENV_PREFIX, DSAConfig, variable

_IRREGULAR_FLAGS = {"enabled": "--dsa-plugin", "use_cute_dsl_indexer_logits": "--use-cute-dsl-indexer-logits"}


def flag(field_name: str) -> str:
    return _IRREGULAR_FLAGS.get(field_name, f"--dsa-plugin-{field_name.replace('_', '-')}")


def add_to_parser(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("dsa-plugin")
    for field in dataclasses.fields(DSAConfig):
        parsing: dict[str, Any] = (
            {"action": argparse.BooleanOptionalAction}
            if field.metadata["type"] is bool
            else {"type": field.metadata["type"], "choices": field.metadata.get("choices")}
        )
        group.add_argument(
            flag(field.name),
            dest=variable(field),
            # A flag that is not given stays out of the namespace, and so leaves its variable in force.
            default=argparse.SUPPRESS,
            help=field.metadata["help"],
            **parsing,
        )


def export(_server_args_class: type, args: argparse.Namespace) -> None:
    os.environ.update({name: str(value) for name, value in vars(args).items() if name.startswith(ENV_PREFIX)})
    read_config()


def read_config() -> DSAConfig:
    try:
        return DSAConfig.from_env()
    except ValueError as error:
        # SGLang would log any other exception from a plugin and carry on without it.
        raise SystemExit(f"dsa-plugin: {error}") from error
