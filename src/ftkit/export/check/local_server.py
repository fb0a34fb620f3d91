"""A server that ftkit starts on a free port of the loopback interface, asks, and ends."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ftkit.export.check.engine import EngineFailed

HOST = "127.0.0.1"
_START_SECONDS, _ANSWER_SECONDS, _STOP_SECONDS = 3600, 1800, 20


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


class LocalServer:
    """A running server. It is asked directly, since a proxy from the environment must not see the prompts."""

    def __init__(self, process: subprocess.Popen[bytes], port: int, output: IO[bytes]) -> None:
        self._process, self.port, self._output = process, port, output

    def post(self, path: str, body: Any) -> Any:
        """Send JSON, and return the JSON of the answer."""
        try:
            status, content = self._request("POST", path, json.dumps(body).encode())
            if status != 200:
                raise EngineFailed(f"{path} answered {status}: {content[:400].decode(errors='replace')}")
            return json.loads(content)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise EngineFailed(f"{path} gave no answer ({error}). Its output ends:\n{self._ending()}") from error

    def wait_until_ready(self, path: str) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if self._request("GET", path, None)[0] == 200:
                    return
            time.sleep(0.1)
        raise EngineFailed(f"it did not start. Its output ends:\n{self._ending()}")

    def _request(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=_ANSWER_SECONDS)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def _ending(self) -> str:
        """Return the last lines of the output that speak of an error, or else its last lines."""
        with contextlib.suppress(subprocess.TimeoutExpired):  # its connections close a moment before it has ended
            if self._process.wait(1) == -signal.SIGKILL:
                return "It was killed, as when a machine runs out of memory."
        size = os.fstat(self._output.fileno()).st_size
        lines = os.pread(self._output.fileno(), 20_000, max(0, size - 20_000)).decode(errors="replace").splitlines()
        return "\n".join(line[:400] for line in ([each for each in lines if "error" in each.lower()] or lines)[-4:])


@contextlib.contextmanager
def run_server(
    command: Sequence[str], port: int, health: str, environment: Mapping[str, str], folder: Path | None = None
) -> Iterator[LocalServer]:
    """Run a server in `folder` while the block lasts, from when its path `health` answers."""
    with tempfile.TemporaryFile() as output:
        try:
            # In a process group of its own, so that its workers end with it.
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=folder,
                env=environment,
                process_group=0,
            )
        except OSError as error:
            raise EngineFailed(f"it did not start: {error}") from error
        try:
            (server := LocalServer(process, port, output)).wait_until_ready(health)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_STOP_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
