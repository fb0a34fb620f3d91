"""A stand-in for the hub on the loopback interface: repositories with commits, a `main` that moves, and bad days."""

import contextlib
import hashlib
import http.server
import json
import posixpath
import re
import threading
from urllib.parse import parse_qs, unquote, urlparse

import huggingface_hub
import pytest
from huggingface_hub.utils import _http

from ftkit.runtime import hub

_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Hub(http.server.ThreadingHTTPServer):
    """`fault` takes a request's number, method and path, and may return a status, with headers or not, to fail with."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.commits, self.main = f"http://127.0.0.1:{self.server_port}", {}, {}
        self.requests, self.downloads, self.fault = [], [], lambda *_: None
        self.bytes_in_ranges = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def push(self, repository, content):
        """Commit a folder, or a dict from the names of files to their bytes."""
        if not isinstance(content, dict):
            content = {
                str(file.relative_to(content)): file.read_bytes() for file in content.rglob("*") if file.is_file()
            }
        commit = self.main[repository] = hashlib.sha1(f"{self.url} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = content
        return commit

    def environment(self, home):
        """The variables that make another process use this hub, and no other server."""
        # `datasets` would count each download on a server of its own.
        quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "NO_PROXY": "127.0.0.1"}
        return {"HF_ENDPOINT": self.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), **quiet}

    @contextlib.contextmanager
    def in_this_process(self, home):
        """Point this process's clients at the stand-in. A request to any other server fails the test."""
        import datasets

        def only_here(request):
            if not str(request.url).startswith(self.url):
                pytest.fail(f"{request.url} is not the stand-in")

        def client():
            made = _http.default_client_factory()
            made.event_hooks["request"].insert(0, only_here)
            return made

        constants = huggingface_hub.constants
        with pytest.MonkeyPatch.context() as patch:
            for module, name in [(constants, "HUGGINGFACE_CO_URL_TEMPLATE"), (datasets.config, "HUB_DATASETS_URL")]:
                patch.setattr(module, name, getattr(module, name).replace(constants.ENDPOINT, self.url))
            patch.setattr(constants, "ENDPOINT", self.url)
            patch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
            patch.setattr(constants, "HF_HUB_OFFLINE", False)
            patch.setattr(datasets.config, "HF_ENDPOINT", self.url)
            patch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
            patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
            patch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)  # it would ask the data set viewer's server
            patch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "datasets")
            huggingface_hub.set_client_factory(client)
            try:
                yield self
            finally:
                huggingface_hub.set_client_factory(_http.default_client_factory)
                as_a_new_process()


def as_a_new_process():
    """Forget what this process has learned from the hub."""
    hub._resolved.clear()
    hub._download_small_files.cache_clear()
    huggingface_hub.HfFileSystem.clear_instance_cache()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        path = unquote(urlparse(self.path).path)
        self.server.requests.append((self.command, path))
        if fault := self.server.fault(len(self.server.requests) - 1, self.command, path):
            return self._answer(*fault) if isinstance(fault, tuple) else self._answer(fault)
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        if not (api or file) or (api or file)[1] not in self.server.main:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        repository, revision = (api[1], api[3] or "main") if api else (file[1], file[2])
        commit = self.server.main[repository] if revision == "main" else revision
        if (files := self.server.commits.get(commit)) is None:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        folders = {name[: found.start()] for name in files for found in re.finditer("/", name)}
        if (name := (api[4] if api else file[3]) or "") and name not in (folders if api else files):
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if file:
            return self._send_file(name, files[name], commit)
        tree = [{"type": "file", "path": own, "size": len(files[own]), "oid": _oid(files[own])} for own in files]
        tree += [{"type": "directory", "path": own, "oid": _oid(own.encode())} for own in folders]
        if api[2] == "paths-info":
            answer = [each for each in tree if each["path"] in parse_qs(body).get("paths", [])]
        elif api[2] == "tree" and "recursive=true" in self.path.lower():
            answer = [each for each in tree if each["path"].startswith(name and f"{name}/")]
        elif api[2] == "tree":
            answer = [each for each in tree if posixpath.dirname(each["path"]) == name]
        else:
            answer = {"id": repository, "sha": commit, "siblings": [{"rfilename": own} for own in files]}
        return self._answer(200, {"Content-Type": "application/json"}, json.dumps(answer).encode())

    do_HEAD = do_POST = do_GET

    def _send_file(self, name, content, commit):
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_oid(content)}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            self.server.bytes_in_ranges += len(part := content[int(wanted[1]) : int(wanted[2]) + 1])
            return self._answer(206, headers, part)
        self.server.downloads += [name] * (self.command == "GET")
        return self._answer(200, headers, content)

    def _answer(self, status, headers=(), content=b""):
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | dict(headers)).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content if self.command != "HEAD" else b"")

    def log_message(self, *_):
        pass


def _oid(content):
    return hashlib.sha1(content).hexdigest()
