"""The W&B relay: a separate process that tails a run's files, and logs their lines with the wandb client.

The client hooks `sys.exit` and the console, interrupts the main thread, and waits for its server without end. Here none
of that reaches the run, and the files are the queue for as long as the server is away.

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
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ftkit.runtime.failure import STOP_SIGNALS
from ftkit.train.tracking.lines import METRICS_FILE, SAMPLE_TEXTS, SAMPLES_FILE, Follower, Line
from ftkit.train.tracking.wandb_files import EarlierStarts, Logged, position

FINISHED, INFO, WARNING, RELEASE = "finished", "info", "warning", "release"
_POLL, _RETRY = 0.5, 20  # seconds
# Seconds that an upload may go on after the run. One that did not finish may soon be resumed, under the same id.
_LINGER_FINISHED, _LINGER_STOPPED = 600, 20
_TABLE_ROWS = 1000  # in the final table of samples


@dataclass(frozen=True)
class Job:
    """What the relay is told when it starts."""

    folder: str
    project: str
    entity: str | None
    id: str
    name: str
    config: dict[str, Any]
    step: int  # of the checkpoint that the run starts from
    repeats: bool  # whether the steps after it will be the same as in an earlier start
    # The `wandb/` folders of the earlier starts under this id. Empty if they are elsewhere, as for a copied checkpoint.
    earlier_folders: list[str]
    log_adapter: bool
    wait_seconds: float


class Relay:
    """Logs one run to W&B. `say(kind, text)` sends a message to the training process."""

    def __init__(self, job: Job, say: Callable[[str, str], None]) -> None:
        self.job, self.say = job, say
        self.ended, self.finished = threading.Event(), False
        self.files = [Follower(Path(job.folder) / name) for name in (METRICS_FILE, SAMPLES_FILE)]
        self.recent_samples: deque[Line] = deque(maxlen=_TABLE_ROWS)
        self.own_folder = Path(job.folder) / "wandb"
        self.logged = self.logged_at_start = Logged()
        self.earlier = EarlierStarts(map(Path, job.earlier_folders), job.id)

    def serve(self) -> None:
        """Open the W&B run, log each new line until the training has ended, and finish the run."""
        metrics, samples = (file.new_lines() for file in self.files)
        import wandb

        # The relay of a start that was killed may still be writing its last rows.
        self.lock = FileLock(self.own_folder / "ftkit-relay.lock")
        with contextlib.suppress(OSError):
            self.lock.acquire(_LINGER_STOPPED)
        self.wandb = wandb
        run = self._open()
        # W&B drops a row whose own step goes back, as it would after a resume from an earlier checkpoint.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        if not run.offline:
            self.say(INFO, f"W&B: {run.url}")
        self.logged = self.logged_at_start = self._logged_before(run)
        self._send(run, metrics, samples)
        ended = False
        while not ended:
            ended = self.ended.wait(_POLL)
            self._send(run, *(file.new_lines() for file in self.files))
        if self.finished:
            self._send_all_samples(run)
        self._finish(run)

    def _logged_before(self, run: Any) -> Logged:
        """Find the rows that W&B has already. Steps that will now differ from their earlier rows are logged again."""
        job = self.job
        if not run.offline:
            logged = Logged.through(run.summary.get("step", 0) if run.resumed else 0)
        elif job.earlier_folders:
            logged = self.earlier.read(own_start=Path(run.settings.sync_dir).name)
        else:
            logged = Logged.through(job.step)
        if not job.repeats:
            shared = Logged.through(job.step)
            logged = Logged(min(logged.metrics, shared.metrics), min(logged.samples, shared.samples))
        if run.offline:
            self.earlier.write_note(self.own_folder, logged)
        return logged

    def _open(self) -> Any:
        """Start the W&B run, offline if the login is refused or the training ends before the server answers."""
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
        """Log in and start an online run, retrying for as long as the server is away."""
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
        """Call `wandb.init` for this job, with the client's own collection of metadata switched off."""
        job = self.job
        # The client's metadata would hold local paths, the user's name and the git remote.
        private: dict[str, Any] = {"save_code": False, "disable_git": True, "x_disable_meta": True}
        settings = self.wandb.Settings(console="off", x_stats_pid=os.getppid(), **private)
        options |= {"project": job.project, "entity": job.entity, "dir": os.environ.get("WANDB_DIR") or job.folder}
        options |= {"resume": "allow", "reinit": "create_new", "allow_val_change": True, "settings": settings}
        return self.wandb.init(id=job.id, name=job.name, config=job.config, **options)

    def _send(self, run: Any, metrics: list[Line], samples: list[Line]) -> None:
        """Log the lines that W&B lacks. Each validation's samples are a table, so the upload grows linearly."""
        rows = [line for line in metrics if position(line) > self.logged.metrics]
        self.recent_samples.extend(samples)
        for step, lines in itertools.groupby(samples, lambda line: line["step"]):
            if step > self.logged_at_start.samples:
                rows.append({"step": step, "samples": self._table(lines)})
        for row in sorted(rows, key=lambda row: row["step"]):
            run.log(row)
            self.logged = self.logged.after(row)

    def _send_all_samples(self, run: Any) -> None:
        """Log one table of every validation's samples, since W&B shows the newest table of a run."""
        steps = {line["step"] for line in self.recent_samples}
        if len(steps) > 1 and self.logged != self.logged_at_start:
            run.log({"step": max(steps), "samples": self._table(self.recent_samples)})

    def _table(self, samples: Iterable[Line]) -> Any:
        columns: list[Any] = ["step", *SAMPLE_TEXTS]
        return self.wandb.Table(columns=columns, data=[[line[name] for name in columns] for line in samples])

    def _finish(self, run: Any) -> None:
        """Log the adapter if asked, and finish the run. A slow upload goes on after the training is released."""
        offline, files = run.offline, shlex.quote(run.settings.sync_dir)
        if self.finished and self.job.log_adapter:
            name = re.sub(r"[^\w.-]+", "-", f"{self.job.name[:60]}-{self.job.id[:40]}-adapter", flags=re.ASCII)
            try:
                run.log_artifact(str(Path(self.job.folder) / "adapter"), name=name, type="model")
            except Exception as error:
                self.say(WARNING, f"W&B did not take the adapter: {error}")
        if not offline:
            self.lock.release()  # the server says what it has
        finishing = _in_background(lambda: run.finish(exit_code=0 if self.finished else 1))
        if not offline and not concurrent.futures.wait([finishing], self.job.wait_seconds).done:
            self.say(WARNING, f"W&B's upload goes on in the background. If it is cut off, run: wandb sync {files}")
            self.say(RELEASE, "")
        finishing.result(_LINGER_FINISHED if self.finished else _LINGER_STOPPED)
        # It closes the log file. A request to a silent server could hold it up.
        concurrent.futures.wait([_in_background(self.wandb.teardown)], 5)
        if offline and self.finished:  # a stopped run's signal may have reached the client before it wrote its rows
            self.earlier.write_note(self.own_folder, self.logged, Path(run.settings.sync_dir).name)
        if offline:
            self.say(INFO, f"To upload the offline W&B run: wandb sync {files}")


def _in_background(action: Callable[[], Any]) -> concurrent.futures.Future[Any]:
    return concurrent.futures.ThreadPoolExecutor(1).submit(action)


def main() -> None:
    """Read a `Job` from stdin, and relay that run."""
    # A scheduler signals every process of a job. This one ends when the run has.
    for number in STOP_SIGNALS:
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
