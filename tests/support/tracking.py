"""Reading back what the W&B client wrote, and a stand-in for its server on the loopback interface."""

import gzip
import http.server
import json
import os
import struct
import threading
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.cases import run_ftkit
from tests.support.processes import free_port

_BLOCK, _HEADER = 32768, 7


def sealed_environment(home, url=None, **more):
    """The client finds no login, knows only a loopback address, reports no errors and probes no machine."""
    url = url or f"http://127.0.0.1:{free_port()}"
    folders = {f"WANDB_{name}_DIR": str(home / name.lower()) for name in ("CONFIG", "CACHE", "ARTIFACT")}
    quiet = {f"WANDB_X_DISABLE_{name}": "true" for name in ("STATS", "META", "MACHINE_INFO")}
    addresses = {"WANDB_BASE_URL": url, "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL": url}
    cleared = {name: None for name in os.environ if name.startswith("WANDB_")}
    return (
        cleared | folders | quiet | addresses | {"NETRC": str(home / "netrc"), "WANDB_ERROR_REPORTING": "false"} | more
    )


def run_in(environment, overrides):
    """On a rank. Returns what the run said."""
    from ftkit.runtime import log

    said = []
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.delenv(name, raising=False) if value is None else patch.setenv(name, value)
        patch.setattr(log, "info", said.append)
        patch.setattr(log, "warn", lambda text: said.append(f"warning: {text}"))
        run_ftkit(overrides)
    return "\n".join(said)


def _records(file):
    """The file is a LevelDB log: after a header, blocks of checksummed pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = file.read_bytes(), _HEADER, b""
    while at + _HEADER <= len(content):
        if (left := -at % _BLOCK) and left < _HEADER:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + _HEADER : at + _HEADER + size]
        at += _HEADER + size
        if kind in (1, 4) and at <= len(content):  # whole, or the last piece
            yield Record.FromString(pending)
            pending = b""


def _values(items):
    return {".".join(item.nested_key) or item.key: json.loads(item.value_json) for item in items}


@dataclass
class Logged:
    folder: Path
    records: list

    def all(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    @property
    def run(self):
        return self.all("run")[0]

    @property
    def config(self):
        return _values(self.run.config.update)

    @property
    def rows(self):
        return [_values(history.item) for history in self.all("history")]

    def column(self, name):
        return [(row["step"], row[name]) for row in self.rows if name in row]

    @property
    def tables(self):
        tables = [json.loads((self.folder / "files" / path).read_text()) for _, path in self.column("samples.path")]
        return [[dict(zip(table["columns"], row, strict=True)) for row in table["data"]] for table in tables]


def logged_in(folder):
    """Each start of the client, the oldest first."""
    return [Logged(file.parent, list(_records(file))) for file in sorted(folder.glob("wandb/*run-2*/*.wandb"))]


class Server(http.server.ThreadingHTTPServer):
    """As much of W&B's server as a run needs. It answers `status` to each path that holds one of `failing`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.failing, self.status = (), 503
        self.rows, self.ids, self.exits, self.refused = [], set(), [], 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def graphql(self, query, variables):
        project = {"id": "p", "name": "tests", "entity": {"id": "e", "name": "team"}}
        if "upsertBucket" in query:
            self.ids.add(variables["name"])
            bucket = {"id": "b", "name": variables["name"], "displayName": "shown", "project": project}
            return {"upsertBucket": {"bucket": bucket, "inserted": True}}
        if "RunResumeStatus" in query:
            if variables["name"] not in self.ids:
                return {"model": project | {"bucket": None}}
            last = json.dumps(self.rows[-1])
            counts = {"logLineCount": 0, "historyLineCount": len(self.rows), "eventsLineCount": 0}
            state = {"summaryMetrics": last, "historyTail": json.dumps([last]), "eventsTail": "[]", "config": "{}"}
            return {"model": project | {"bucket": {"id": "b", "wandbConfig": '{"t": 1}', **counts, **state}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/upload"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": files}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "team", "username": "user", "teams": {"edges": []}}}
        return {}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = gzip.decompress(body) if self.headers.get("Content-Encoding") == "gzip" else body
        status, answer = 200, {}
        if any(part in self.path for part in server.failing):
            status, server.refused = server.status, server.refused + 1
        elif self.path == "/graphql":
            request = json.loads(body)
            answer = {"data": server.graphql(request["query"], request.get("variables"))}
        elif self.path.endswith("/file_stream"):
            request = json.loads(body)
            server.rows += map(json.loads, request.get("files", {}).get("wandb-history.jsonl", {}).get("content", ()))
            server.exits += [request["exitcode"]] if request.get("complete") else []
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *_):
        pass
