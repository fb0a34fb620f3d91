"""A process of its own that follows a run's files, and hands them to the Weights & Biases client.

The client hooks `sys.exit` and the console, interrupts the main thread, and waits for its server without end. Here
none of that reaches the run, and the files are the queue for as long as the server is away.

Its input is a `Job`, then `FINISHED` if the run ends well. Its output is messages for the user, then `RELEASE`.
"""

import concurrent.futures
import contextlib
import itertools
import json
import os
import re
import shlex
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ftkit.train.watching.lines import METRICS_FILE, SAMPLE_TEXTS, SAMPLES_FILE, Follower, Line

FINISHED, INFO, WARNING, RELEASE = "finished", "info", "warning", "release"
_POLL, _RETRY = 0.5, 20  # seconds
# Seconds that an upload may go on after the run. One that did not finish may soon be resumed, under the same id.
_LINGER_FINISHED, _LINGER_STOPPED = 600, 20
_TABLE_ROWS = 1000


@dataclass(frozen=True)
class Job:
    folder: str
    project: str
    entity: str | None
    id: str
    name: str
    config: dict[str, Any]
    old_metrics: int  # lines that came with the checkpoint
    old_samples: int
    continues: bool  # whether those were logged under this id
    log_adapter: bool
    wait_seconds: float


class Relay:
    def __init__(self, job: Job, say: Callable[[str, str], None]) -> None:
        self.job, self.say = job, say
        self.ended, self.finished = threading.Event(), False
        self.files = [Follower(Path(job.folder) / name) for name in (METRICS_FILE, SAMPLES_FILE)]
        self.table: list[Line] = []

    def serve(self) -> None:
        metrics, samples = (file.new_lines() for file in self.files)
        import wandb

        self.wandb = wandb
        run = self._open()
        # W&B drops a row whose own step goes back, as it would after a resume from an earlier checkpoint.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        if run.offline:
            known = float("inf") if self.job.continues else 0
        else:
            known = run.summary.get("step", 0) if run.resumed else 0
            self.say(INFO, f"W&B: {run.url}")
        self.table = [line for line in samples[: self.job.old_samples] if line["step"] <= known]
        sent = sum(line["step"] <= known for line in metrics[: self.job.old_metrics])
        self._send(run, metrics[sent:], samples[len(self.table) :])
        ended = False
        while not ended:
            ended = self.ended.wait(_POLL)
            self._send(run, *(file.new_lines() for file in self.files))
        self._finish(run)

    def _open(self) -> Any:
        if self.wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
            return self._init()
        connection, started = _in_background(self._connect), time.monotonic()
        while not concurrent.futures.wait([connection], _POLL).done:
            if self.ended.is_set() and time.monotonic() - started > self.job.wait_seconds:
                break
        if connection.done() and connection.exception() is None:
            return connection.result()
        cause = connection.exception() if connection.done() else "its server has not answered"
        self.say(WARNING, f"W&B logs offline: {cause}")
        return self._init(mode="offline")

    def _connect(self) -> Any:
        if not self.wandb.login(prompt=False, verify=False):
            raise PermissionError("you are not logged in. Run `wandb login`, or set WANDB_API_KEY.")
        for attempt in itertools.count():
            try:
                self.wandb.Api()  # it checks the key. Unlike a failed `init`, it leaves no empty run behind.
                return self._init()
            except self.wandb.errors.AuthenticationError as error:
                # The client raises this for an outage too. Only a refusal is final.
                answer = getattr(error.__cause__, "response", None)
                if error.__cause__ is None or getattr(answer, "http_status", None) in (401, 403):
                    raise PermissionError(f"{error}. Run `wandb login --relogin`.") from error
                if not attempt and not self.ended.is_set():
                    self.say(WARNING, "W&B cannot be reached. The run goes on, and W&B catches up when it is back.")
                time.sleep(min(_RETRY, 1 + attempt))

    def _init(self, **options: Any) -> Any:
        job = self.job
        settings = self.wandb.Settings(console="off", save_code=False, x_stats_pid=os.getppid())
        options |= {"project": job.project, "entity": job.entity, "dir": os.environ.get("WANDB_DIR") or job.folder}
        options |= {"resume": "allow", "reinit": "create_new", "allow_val_change": True, "settings": settings}
        return self.wandb.init(id=job.id, name=job.name, config=job.config, **options)

    def _send(self, run: Any, metrics: list[Line], samples: list[Line]) -> None:
        rows = list(metrics)
        columns: list[Any] = ["step", *SAMPLE_TEXTS]
        if samples:  # W&B shows the newest table, so each holds the earlier samples too
            self.table = [*self.table, *samples][-_TABLE_ROWS:]
            table = self.wandb.Table(columns=columns, data=[[line[name] for name in columns] for line in self.table])
            rows.append({"step": samples[-1]["step"], "samples": table})
        for row in sorted(rows, key=lambda row: row["step"]):
            run.log(row)

    def _finish(self, run: Any) -> None:
        offline, files = run.offline, shlex.quote(run.settings.sync_dir)
        if self.finished and self.job.log_adapter:
            name = re.sub(r"[^\w.-]+", "-", f"{self.job.name[:60]}-{self.job.id[:40]}-adapter", flags=re.ASCII)
            try:
                run.log_artifact(str(Path(self.job.folder) / "adapter"), name=name, type="model")
            except Exception as error:
                self.say(WARNING, f"W&B did not take the adapter: {error}")
        finishing = _in_background(lambda: run.finish(exit_code=0 if self.finished else 1))
        if not offline and not concurrent.futures.wait([finishing], self.job.wait_seconds).done:
            self.say(WARNING, f"W&B's upload goes on in the background. If it is cut off, run: wandb sync {files}")
            self.say(RELEASE, "")
        finishing.result(_LINGER_FINISHED if self.finished else _LINGER_STOPPED)
        # It closes the log file. A request to a silent server could hold it up.
        concurrent.futures.wait([_in_background(self.wandb.teardown)], 5)
        if offline:
            self.say(INFO, f"To upload the offline W&B run: wandb sync {files}")


def _in_background(action: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    return concurrent.futures.ThreadPoolExecutor(1).submit(action)


def main() -> None:
    # A scheduler signals every process of a job. This one ends when the run has.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    messages = os.dup(1)
    os.dup2(2, 1)  # what the client prints goes to the log

    def say(kind: str, text: str) -> None:
        with contextlib.suppress(OSError):  # the run may be gone
            os.write(messages, json.dumps([kind, text]).encode() + b"\n")

    relay = Relay(Job(**json.loads(sys.stdin.buffer.readline())), say)

    def await_end() -> None:
        relay.finished = sys.stdin.buffer.readline().strip() == FINISHED.encode()
        relay.ended.set()
        time.sleep(relay.job.wait_seconds + _LINGER_FINISHED)  # whichever call of the client hangs
        os._exit(1)

    _in_background(await_end)
    try:
        relay.serve()
    except Exception as error:
        traceback.print_exc()
        say(WARNING, f"W&B gets nothing more, which does not harm the run: {error!r}")
    say(RELEASE, "")
    os._exit(0)  # the client's exit hooks would wait for the server again


if __name__ == "__main__":
    main()
