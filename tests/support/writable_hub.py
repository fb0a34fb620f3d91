"""The stand-in for the hub, with what an upload needs: new repositories, large files by their hash, and commits."""

import base64
import json
import re

from tests.support.hub import Hub, _Handler


class WritableHub(Hub):
    """`is_cut(method, path)` says whether to drop the connection half-way through a request."""

    def __init__(self):
        super().__init__()
        self.RequestHandlerClass = _UploadHandler
        self.private, self.objects, self.received, self.is_cut = {}, {}, [], lambda *_: False

    def files(self, repository):
        return self.commits[self.main[repository]]


class _UploadHandler(_Handler):
    def do_GET(self):
        if (repository := self.path.partition("?")[0].removeprefix("/api/models/")) not in self.server.private:
            return super().do_GET()
        siblings = [{"rfilename": name} for name in self.server.files(repository)]
        found = {"id": repository, "sha": self.server.main[repository], "siblings": siblings}
        return self._json(found | {"private": self.server.private[repository]})

    def do_POST(self):
        hub, length = self.server, int(self.headers["Content-Length"])
        hub.requests.append((self.command, self.path))
        if hub.is_cut(self.command, self.path):
            return self.rfile.read(length // 2)
        body = self.rfile.read(length)
        if status := hub.fault(len(hub.requests) - 1, self.command, self.path):
            return self._answer(status)
        if self.command == "PUT":
            hub.received.append(oid := self.path.rpartition("/")[2])
            hub.objects[oid] = body
            return self._answer(200)
        if found := re.fullmatch(r"/api/models/(.+)/commit/main", self.path):
            return self._commit(found[1], map(json.loads, body.splitlines()))
        return self._answer_request(json.loads(body))

    do_PUT = do_POST

    def _answer_request(self, asked):
        hub = self.server
        if self.path == "/api/repos/create":
            repository = f"{asked['organization'] or 'me'}/{asked['name']}"
            if repository in hub.private:
                return self._json({"url": f"{hub.url}/{repository}"}, 409)
            hub.private[repository] = asked["visibility"] == "private"
            hub.push(repository, {})
            return self._json({"url": f"{hub.url}/{repository}"})
        if "/preupload/" in self.path:
            modes = {
                each["path"]: "lfs" if each["path"].endswith(("tensors", "gguf")) else "regular"
                for each in asked["files"]
            }
            return self._json(
                {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
            )
        if self.path.endswith("/objects/batch"):
            for each in (each for each in asked["objects"] if each["oid"] not in hub.objects):
                each["actions"] = {"upload": {"href": f"{hub.url}/objects/{each['oid']}"}}
            return self._json({"transfer": "basic", "objects": asked["objects"]})
        return self._json({}) if self.path == "/api/validate-yaml" else self._answer(404)

    def _commit(self, repository, lines):
        files = dict(self.server.files(repository))
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "deletedFile":
                del files[value["path"]]
            elif kind != "header":
                files[value["path"]] = (
                    base64.b64decode(value["content"]) if kind == "file" else self.server.objects[value["oid"]]
                )
        commit = self.server.push(repository, files)
        return self._json({"commitUrl": f"{self.server.url}/{repository}/commit/{commit}", "commitOid": commit})

    def _json(self, answer, status=200):
        return self._answer(status, {"Content-Type": "application/json"}, json.dumps(answer).encode())
