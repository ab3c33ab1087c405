"""The endpoints of a replay, over characters for tokens, and of a soak. Its log starts with its arguments and pids.

With the plugin it takes half the GPU time, and answers differently once a prompt ends in "differ".
"""

import argparse
import gzip
import itertools
import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from mock_generation import Generation

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("--model-path", "--host", "--port", "--admin-api-key", "--fault"):
    parser.add_argument(name)
parser.add_argument("--speculative-num-steps", type=int)
parser.add_argument("--max-total-tokens", type=int)
parser.add_argument("--dsa-plugin", action=argparse.BooleanOptionalAction)
options, _ = parser.parse_known_args()
histories, profile, generation = [], {}, Generation(options)


def graph_events():
    """Some pieces of a prefill graph, then steps of 4 ms, and 1 ms more for the draft's two graphs."""
    target, draft = (20, 200), (2, 250)
    graphs = [(3, 900)] * 30 + ([draft, target, draft] if options.speculative_num_steps else [target]) * 13
    now = 0
    for launch, (nodes, stock_us) in enumerate(graphs):
        for _ in range(nodes):
            duration = stock_us / (2 if options.dsa_plugin else 1)
            details = {"correlation": launch, "stream": 7}
            yield {"cat": "kernel", "name": "kernel", "ts": now, "dur": duration, "args": details}
            now += duration
        now += 5000


class Handler(BaseHTTPRequestHandler):
    def reply(self, text, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        answers = {
            "/v1/models": {"data": [{"id": options.model_path}]},
            "/model_info": {"tokenizer_path": options.model_path},
            "/server_info": {"speculative_num_steps": options.speculative_num_steps, "max_total_num_tokens": 64000},
        }
        self.reply(json.dumps(answers[self.path]))

    def do_POST(self):
        path = self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        if path == "/v1/chat/completions":
            return self.chat(body)
        if path == "/tokenize":
            return self.reply(json.dumps({"tokens": list(json.dumps(body["messages"]).encode())}))
        if path == "/generate" and body.get("stream"):
            return self.stream(generation.chunks(body))
        if path == "/generate" and body.get("return_logprob"):
            return self.reply(json.dumps(generation.complete(body)))
        if path == "/generate":
            if options.fault == "hang":
                print("hanging", flush=True)
                time.sleep(60)
            return self.reply("the input is too long", 400) if options.fault == "refuse" else self.reply("[]")
        if self.headers["Authorization"] != f"Bearer {options.admin_api_key}":
            return self.reply("", 401)
        if path == "/flush_cache":
            histories.clear()
            generation.flush()
        elif path == "/abort_request":
            generation.aborted.add(body["rid"])
        elif path == "/start_profile":
            profile.update(body)
        elif path == "/stop_profile":
            for rank, events in enumerate([list(graph_events()), []]):
                trace = Path(profile["output_dir"], f"0-TP-{rank}.trace.json.gz")
                trace.write_bytes(gzip.compress(json.dumps({"traceEvents": events}).encode()))
        return self.reply("")

    def stream(self, chunks):
        """In HTTP's chunks, as SGLang does: the client would otherwise wait for its buffer to fill."""
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for text in itertools.chain(map(json.dumps, chunks), ["[DONE]"]):
            self.wfile.write(f"{len(text) + 8:x}\r\ndata: {text}\n\n\r\n".encode())
        self.wfile.write(b"0\r\n\r\n")

    def chat(self, body):
        prompt = "".join(message["content"] for message in body["messages"])
        cached = max((len(history) for history in histories if prompt.startswith(history)), default=0)
        reply = ("p" if options.dsa_plugin and prompt.endswith("differ") else "s") * body["max_completion_tokens"]
        histories.append(prompt + reply)
        self.reply("")
        for token in reply:
            time.sleep(0.005)
            self.send_event(choices=[{"delta": {"content": token}}])
        if body["return_cached_tokens_details"]:
            self.send_event(choices=[], sglext={"cached_tokens_details": {"device": cached}})
        if body["stream_options"]["include_usage"]:
            self.send_event(choices=[], usage={"prompt_tokens": len(prompt), "completion_tokens": len(reply)})
        self.wfile.write(b"data: [DONE]\n\n")

    def send_event(self, **event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


scheduler = subprocess.Popen(["sleep", "300"])
print(json.dumps({"arguments": sys.argv[1:], "processes": [os.getpid(), scheduler.pid]}), flush=True)
if options.fault == "crash":
    sys.exit(3)
if options.dsa_plugin:
    kernels = "every stage is stock (no reason)" if options.fault == "idle" else "logits=mock, attention=mock"
    print(f"dsa-plugin: {kernels}")
ThreadingHTTPServer.request_queue_size = 64
with ThreadingHTTPServer((options.host, int(options.port)), Handler) as server:
    print("ready to roll", flush=True)
    server.serve_forever()
