"""Sends one request, and tells from the server's reply what happened to it."""

import itertools
import json
import uuid
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch

from e2e.server import Server
from e2e.soak.traffic import LONGEST, Request
from e2e.stand_in import VOCABULARY, continuation

_LOGPROBS = {"return_logprob": True, "token_ids_logprob": list(range(0, VOCABULARY, 128))}


class Event(StrEnum):
    COMPLETED = "completed"
    ABORTED = "was aborted"
    RETRACTED = "was retracted"
    PREFIX_HIT = "hit a prefix on the GPU"
    LOADED_BACK = "was loaded back from the host"
    AT_LIMIT = "reached the context limit"


@dataclass(frozen=True, eq=False)
class Reply:
    request: Request
    events: list[Event]
    logprobs: torch.Tensor | None = None  # `[new tokens, probed tokens]`, unless the request was to be aborted.


def send(server: Server, request: Request) -> Reply:
    sampling = {"temperature": 0, "max_new_tokens": request.new_tokens}
    body = {"rid": uuid.uuid4().hex, "input_ids": request.prompt, "sampling_params": sampling, **_LOGPROBS}
    if request.abort_after is None:
        return _completed(server, request, server.post("/generate", **body).json())
    with server.stream("/generate", **body) as response:
        chunks = (json.loads(line[5:]) for line in response.iter_lines() if line.startswith(b"data: {"))
        received = list(itertools.islice(chunks, request.abort_after))
        if request.disconnects:
            return Reply(request, [])  # Nothing confirms this abort, but the server must come to rest.
        server.post("/abort_request", rid=body["rid"])
        received += chunks
    ending = received[-1].get("meta_info", {}).get("finish_reason") if received else None
    # The scheduler's own aborts, as when it is out of memory, carry a status.
    if not ending or (ending.get("status_code") or 0) >= 500:
        raise RuntimeError(f"an aborted request ended badly: {str(ending or received[-1:])[:300]}: see {server.log}")
    return Reply(request, [Event.ABORTED] if ending["type"] == "abort" else [])


def send_batch(server: Server, requests: list[Request]) -> list[Reply]:
    prompts, new_tokens = [request.prompt for request in requests], [request.new_tokens for request in requests]
    answers = server.generate(prompts, new_tokens, **_LOGPROBS)
    return [_completed(server, *pair) for pair in zip(requests, answers, strict=True)]


def _completed(server: Server, request: Request, answer: dict[str, Any]) -> Reply:
    """The stand-in's weights fix its text, so every reply's tokens are checked, on either server."""
    details = answer["meta_info"]
    cached = details.get("cached_tokens_details") or {}
    happened = {
        Event.COMPLETED: True,
        Event.RETRACTED: details.get("num_retractions"),
        Event.PREFIX_HIT: cached.get("device"),
        Event.LOADED_BACK: cached.get("host"),
        Event.AT_LIMIT: len(request.prompt) + request.new_tokens == LONGEST,
    }
    events = [event for event, count in happened.items() if count]
    tokens, steps = answer["output_ids"], details["output_token_ids_logprobs"]
    if tokens != continuation(request.prompt, request.new_tokens) or len(steps) != len(tokens):
        raise RuntimeError(
            f"wrong reply to a prompt of {len(request.prompt)} tokens ({', '.join(events)}): {len(tokens)} tokens and "
            f"{len(steps)} log-probabilities for {request.new_tokens}, ending in {tokens[-4:]} "
            f"with {details['finish_reason']}: see {server.log}"
        )
    # SGLang sends null for a value that is not finite.
    values = [[torch.nan if entry[0] is None else entry[0] for entry in step] for step in steps]
    return Reply(request, events, torch.tensor(values))
