"""A stand-in for `vllm serve` with no model: it renders and tokenises prompts, and answers with the byte `a`."""

import http.server
import json
import os
import sys
from pathlib import Path

import jinja2
from tokenizers import Tokenizer

base, options = Path(sys.argv[2]), dict(zip(sys.argv, sys.argv[1:], strict=False))
Path(os.environ["STAND_IN_PID"]).write_text(str(os.getpid()))
if os.environ["STAND_IN_FAULT"] == "no start":
    sys.exit("ValueError: no room for the KV cache")
tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
template = base / "chat_template.jinja" if os.environ["STAND_IN_FAULT"] == "template" else options["--chat-template"]
generation = base if os.environ["STAND_IN_FAULT"] == "stop" else Path(options["--generation-config"])
stops = json.loads((generation / "generation_config.json").read_text())["eos_token_id"]


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self._send({})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert options["--lora-modules"].startswith(f"{body['model']}=")
        if self.path == "/tokenize":
            source = jinja2.Template(Path(template).read_text(), trim_blocks=True)
            text = source.render(messages=body["messages"], add_generation_prompt=True)
            return self._send({"tokens": tokenizer.encode(text).ids})
        token = int(next(iter(body.get("logit_bias", [tokenizer.token_to_id("a")]))))
        stopped = token in (stops if isinstance(stops, list) else [stops])
        choice = {"token_ids": [token] * (1 if stopped else body["max_tokens"])}
        return self._send({"choices": [choice | {"finish_reason": "stop" if stopped else "length"}]})

    def _send(self, answer):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


http.server.HTTPServer((options["--host"], int(options["--port"])), Handler).serve_forever()
