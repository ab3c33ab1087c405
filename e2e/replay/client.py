"""SGLang's benchmark client, run against one of our servers."""

import contextlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from e2e.replay import ReplayError
from e2e.replay.trace import Trace
from e2e.server import Server


@contextlib.contextmanager
def waiting_client(
    server: Server, trace: Trace, concurrency: int, output_tokens: int
) -> Iterator[Callable[[], dict[str, Any]]]:
    """A function that empties the prefix cache, replays the trace, and returns the client's result.

    The client's imports take many seconds, so it starts now, beside the server, and waits for a line of input.
    """
    module = "serving" if importlib.metadata.version("sglang").startswith("0.") else "server_traffic"
    program = f"from sglang.benchmark.{module} import cli_main; input(); cli_main()"
    log = server.log.with_name(f"{server.log.stem}-client{concurrency}.log")
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        trace_file, result_file = Path(folder, "trace.json"), Path(folder, "result.jsonl")
        trace_file.write_text(trace.model_dump_json(), encoding="utf-8")
        flags = f"""--backend sglang-oai-chat --base-url {server.url} --dataset-name agentic-trace
            --num-prompts {len(trace.conversations)} --max-concurrency {concurrency}
            --sharegpt-output-len {output_tokens} --warmup-requests 0 --flush-cache --cache-report --output-details"""
        client = subprocess.Popen(
            [sys.executable, "-c", program, *flags.split(), "--dataset-path", trace_file, "--output-file", result_file],
            # The client sends this variable as its bearer token, which the flush needs.
            env=os.environ | {"OPENAI_API_KEY": server.admin_key, "no_proxy": "127.0.0.1"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            process_group=server.process.pid,  # So it ends when the server does.
        )

        def replay() -> dict[str, Any]:
            client.communicate(b"\n")
            if client.returncode:
                raise ReplayError(f"SGLang's benchmark client failed: see {log} and {server.log}")
            result: dict[str, Any] = json.loads(result_file.read_bytes())
            require_replies(trace, result, server.log)
            return result

        with client:
            try:
                yield replay
            finally:
                client.kill()


def require_replies(trace: Trace, result: dict[str, Any], log: Path) -> None:
    """The client leaves a failed turn out of its figures, and counts an error inside a stream as an empty reply."""
    places = [(index, turn) for index, turns in enumerate(trace.conversations) for turn in range(len(turns))]
    for (index, turn), error, reply in zip(places, result["errors"], result["generated_texts"], strict=True):
        if error or not reply:
            cause = error.strip().splitlines()[-1] if error else "the reply is empty"
            raise ReplayError(f"conversations[{index}][{turn}] failed: {cause}: see {log}")
