"""An SGLang server in a process group of its own, listening on loopback only."""

import contextlib
import gzip
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import requests

_HOST = "127.0.0.1"
# Below the ephemeral range, where another process could take a port before the server binds it.
# Commands that run at the same time start at different ports, for the same reason.
_PORTS = iter(range(21000 + os.getpid() % 100 * 100, 32000))
_GPU_EVENTS = ("kernel", "gpu_memset", "gpu_memcpy")


class GpuEvent(NamedTuple):
    name: str
    start_us: float
    duration_us: float
    stream: int

    @property
    def end_us(self) -> float:
        return self.start_us + self.duration_us


def mtp_flags(steps: int) -> list[str]:
    """The flags for a chain of `steps` draft tokens from the model's MTP layer; none for 0."""
    chain = ["--speculative-algorithm", "EAGLE", "--speculative-eagle-topk", "1"]
    lengths = ["--speculative-num-steps", str(steps), "--speculative-num-draft-tokens", str(steps + 1)]
    return chain + lengths if steps else []


class Server:
    """Starts at once, and stops at the end of its `with` block. Without `chat` it takes and returns only token ids."""

    def __init__(
        self,
        model: Path | str,
        log: Path,
        flags: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
        timeout: float = 600,
        chat: bool = False,
    ) -> None:
        self.log = log
        self._timeout = timeout
        self._folder = tempfile.TemporaryDirectory()
        port, self.admin_key = _free_port(), secrets.token_hex(16)
        self.url = f"http://{_HOST}:{port}"
        self._session = requests.Session()
        self._session.trust_env = False  # No proxy.
        self._session.headers["Authorization"] = f"Bearer {self.admin_key}"
        self._session.headers["Connection"] = "close"  # The server may close an idle one just as it is reused.
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(model)]
        command += [] if chat else ["--skip-tokenizer-init"]
        command += ["--host", _HOST, "--port", str(port), "--nccl-port", str(_free_port())]
        command += ["--admin-api-key", self.admin_key, "--attention-backend", "dsa", "--random-seed", "0"]
        # Greedy token ids need no sampling kernels or grammars, so the server need not build or import them.
        command += ["--sampling-backend", "pytorch", "--grammar-backend", "none", *flags]
        loopback = {
            # torch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._folder.name}/rendezvous",
            "SGLANG_HOST_IP": _HOST,
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        environment = {**os.environ, **(variables or {}), **loopback}
        with log.open("w") as output:
            self.process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._session.close()
        self._folder.cleanup()

    def lifeline(self) -> subprocess.Popen[bytes]:
        """Kills the server when its input closes, which happens even if this process gets SIGKILL."""
        command = ["sh", "-c", "read line; kill -s KILL 0"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, process_group=self.process.pid)

    def wait_until_ready(self, timeout: float | None = None) -> None:
        timeout = timeout or self._timeout
        deadline = time.monotonic() + timeout
        while b"ready to roll" not in self.log.read_bytes():
            if self.process.poll() is not None:
                raise RuntimeError(f"the server exited with status {self.process.returncode}: see {self.log}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"the server was not ready after {timeout} s: see {self.log}")
            time.sleep(0.2)

    def start_up_line(self) -> str:
        """Fails unless the plugin serves: stock could otherwise be compared with itself."""
        lines = re.findall(r"dsa-plugin: (.*)", self.log.read_text(errors="replace"))
        for line in lines:
            if "attention=" in line:
                return str(line)
        reason = lines[0] if lines else "SGLang did not load it"
        raise RuntimeError(f"the plugin runs no stage: {reason}: see {self.log}")

    def post(self, path: str, **body: Any) -> requests.Response:
        return self._post(path, body, stream=False)

    def stream(self, path: str, **body: Any) -> requests.Response:
        return self._post(path, body | {"stream": True}, stream=True)

    def _post(self, path: str, body: dict[str, Any], stream: bool) -> requests.Response:
        response = self._session.post(self.url + path, json=body, timeout=self._timeout, stream=stream)
        response.raise_for_status()
        return response

    def settings(self) -> dict[str, Any]:
        """The server's arguments, as it has resolved them."""
        response = self._session.get(f"{self.url}/server_info", timeout=self._timeout)
        response.raise_for_status()
        return dict(response.json())

    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: Sequence[int], **options: Any) -> list[Any]:
        """One batch of greedy completions. `options` are further fields of SGLang's `/generate`."""
        sampling = [{"temperature": 0, "max_new_tokens": count, "ignore_eos": True} for count in new_tokens]
        return list(self.post("/generate", input_ids=prompts, sampling_params=sampling, **options).json())

    def profile(
        self, work: Callable[[], object], keep_as: Path | None = None, host: bool = False
    ) -> list[list[GpuEvent]]:
        """The first rank's GPU events while `work` runs, by launch and in order of time.

        `keep_as` receives the profiler's trace, which with `host` has PyTorch's operators too.
        """
        with tempfile.TemporaryDirectory() as folder:
            self.post("/start_profile", output_dir=folder, activities=["GPU", *["CPU"] * host], with_stack=False)
            work()
            self.post("/stop_profile")
            trace = min(Path(folder).rglob("*.json.gz"))  # Each rank writes one.
            if keep_as:
                shutil.copy(trace, keep_as)
            return _launches(json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"])

    def profile_graphs(self, work: Callable[[], object], keep_as: Path | None = None) -> list[list[GpuEvent]]:
        """Only the replays of CUDA graphs: any other launch has a single event."""
        return [events for events in self.profile(work, keep_as) if len(events) > 1]


def _launches(events: list[Any]) -> list[list[GpuEvent]]:
    """A graph's nodes all carry the correlation id of its launch."""
    launches = defaultdict(list)
    for event in sorted((event for event in events if event.get("cat") in _GPU_EVENTS), key=lambda event: event["ts"]):
        details = event["args"]
        launches[details["correlation"]].append(GpuEvent(event["name"], event["ts"], event["dur"], details["stream"]))
    return list(launches.values())


def _free_port() -> int:
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server((_HOST, port)):
            return port
    raise RuntimeError("no free port on loopback")
