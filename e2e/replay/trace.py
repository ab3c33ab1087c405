"""Conversations in the format of SGLang's `agentic-trace` data set."""

import json
import random
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from e2e.replay import ReplayError
from e2e.tokenizer import random_text

_SHOWN_FAULTS = 5


class Message(BaseModel):
    role: Literal["system", "developer", "user", "tool"]  # The assistant's messages come from the server.
    content: str | list[dict[str, Any]]


class Turn(BaseModel):
    messages: list[Message]


def _turns_with_messages(turns: list[Turn]) -> list[Turn]:
    """SGLang's client sends no request for the others."""
    if not (kept := [turn for turn in turns if turn.messages]):
        raise ValueError("the conversation has no messages")
    return kept


class Trace(BaseModel):
    conversations: list[Annotated[list[Turn], AfterValidator(_turns_with_messages)]] = Field(min_length=1)


def read_trace(path: Path) -> Trace:
    try:
        return Trace.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        faults = [f"{path}: {_place(fault['loc'])}: {fault['msg']}" for fault in error.errors()]
        rest = [f"and {len(faults) - _SHOWN_FAULTS} more"] * (len(faults) > _SHOWN_FAULTS)
        raise ReplayError("\n".join(faults[:_SHOWN_FAULTS] + rest)) from error
    except ValueError as error:
        raise ReplayError(f"{path}: not a JSON document: {error}") from error


def _place(location: tuple[int | str, ...]) -> str:
    # Below a message's field, pydantic lists the members of its union type.
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in location[:6])
    return "".join(steps).removeprefix(".") or "top level"


def generate_trace(conversations: int, first_turn_tokens: int = 50_000, turns: int = 10) -> Trace:
    """An agent at work: a long task, then a tool's output in each turn. The conversations share no text."""
    generator = random.Random(0)

    def conversation() -> list[Turn]:
        lengths = [first_turn_tokens, *(generator.randint(800, 2000) for _ in range(turns - 1))]
        return [Turn(messages=[Message(role="user", content=random_text(length, generator))]) for length in lengths]

    return Trace(conversations=[conversation() for _ in range(conversations)])
