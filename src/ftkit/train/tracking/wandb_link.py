"""The training process's side of W&B: choosing the W&B run to log to, and starting and ending the relay process."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import secrets
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from ftkit.config.resume_defaults import dotted_keys
from ftkit.config.tracking import WandbConfig
from ftkit.config.trust import public_settings
from ftkit.data.cache import digest
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.train.resume.changes import keys_of_the_updates
from ftkit.train.run import Run
from ftkit.train.tracking import wandb_relay

_IN_MANIFEST = "wandb run"  # among the fingerprints
_START_FILE = "wandb/ftkit-run.json"
_LOCAL_WORK = 120  # seconds for the relay to start and to write its files, on the slowest machine
_AFTER_A_FAILURE = 1.5  # seconds, within the monitor's grace. The relay finishes alone.


def is_on(config: WandbConfig) -> bool:
    return bool(config.project) and (config.mode or os.environ.get("WANDB_MODE")) != "disabled"


def earlier_run(run: Run) -> dict[str, Any]:
    """Return the W&B run that the checkpoint's steps were logged to, or {}.

    A checkpoint may be someone else's, so this alone never decides where a run is logged.
    """
    return _checked(run.checkpoint.manifest.fingerprints.get(_IN_MANIFEST) if run.checkpoint else None)


def _checked(identity: Any) -> dict[str, Any]:
    whole = isinstance(identity, dict) and all(isinstance(identity.get(key), str) for key in ("id", "project", "name"))
    return identity if whole and re.fullmatch(r"\w[\w.-]{0,127}", identity["id"]) else {}


def _identity(run: Run) -> dict[str, Any]:
    """Return the id, name, project and entity of the W&B run to log to.

    An earlier run is continued only in the project that the user names now, and unless it is given another name.
    A sweep's runs may all start from one checkpoint, so each continues only what was started in its own folder.
    """
    config = run.config.wandb
    candidates = [earlier_run(run), _last_start(run.output.folder)]  # that start may have saved no checkpoint
    candidates = candidates[1:] if run.in_sweep else candidates
    given_id, name = os.environ.get("WANDB_RUN_ID"), config.name or os.environ.get("WANDB_NAME")
    asked = {"project": config.project, "entity": config.entity, "name": name, "id": given_id}
    fits = (each for each in candidates if all(not value or each.get(key) == value for key, value in asked.items()))
    fresh = {"id": given_id or secrets.token_hex(6), "name": name or run.output.folder.resolve().name}
    return next(fits, asked | fresh)


def _last_start(folder: Path) -> dict[str, Any]:
    """Return the W&B run that the last start in a run's folder logged to, or {}."""
    with contextlib.suppress(OSError, ValueError):
        return _checked(json.loads((folder / _START_FILE).read_bytes()))
    return {}


def _course(run: Run, plan: Plan) -> str:
    """Hash the keys that decide each step's metrics. Two starts with the same hash log the same rows."""
    keys = dotted_keys(run.config)
    return digest([plan.steps, {name: keys[name] for name in keys_of_the_updates(run.config)}])


def _earlier_folders(run: Run, run_id: str) -> list[str]:
    """List the `wandb/` folders that hold this W&B run's earlier starts. See `Job.earlier_folders`."""
    runs = [run.output.folder, *([run.checkpoint.folder.resolve().parent.parent] if run.checkpoint else [])]
    if run_id == earlier_run(run).get("id") and not any(_last_start(each).get("id") == run_id for each in runs):
        return []
    return [str(Path(each, "wandb").absolute()) for each in (*runs, os.environ.get("WANDB_DIR")) if each]


def _nested(dotted: dict[str, Any]) -> dict[str, Any]:
    """Turn `{"a.b": 1}` into `{"a": {"b": 1}}`."""
    tree: dict[str, Any] = {}
    for name, value in dotted.items():
        *sections, last = name.split(".")
        functools.reduce(lambda branch, section: branch.setdefault(section, {}), sections, tree)[last] = value
    return tree


class WandbLink:
    """Starts the relay process, and shows its messages."""

    def __init__(self, run: Run, plan: Plan) -> None:
        config, folder = run.config.wandb, run.output.folder.absolute()
        identity = run.fingerprints[_IN_MANIFEST] = _identity(run) | {"course": _course(run, plan)}
        before = _last_start(folder) or earlier_run(run)
        job = wandb_relay.Job(
            folder=str(folder),
            project=str(config.project),
            entity=config.entity,
            id=identity["id"],
            name=identity["name"],
            config=_nested(public_settings(run.config))
            | {"plan": {"ranks": run.world.size} | {key: value for key, value, _ in plan.choices}},
            step=run.checkpoint.manifest.progress.step if run.checkpoint else 0,
            repeats=before.get("course") == identity["course"],
            earlier_folders=_earlier_folders(run, identity["id"]),
            log_adapter=config.log_adapter,
            wait_seconds=config.wait_seconds,
        )
        (folder / _START_FILE).parent.mkdir(exist_ok=True)
        (folder / _START_FILE).write_text(json.dumps(identity) + "\n")
        environment = {"WANDB_DATA_DIR": str(folder / "wandb"), **os.environ}  # where artifacts wait for their upload
        environment |= {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "WANDB_SILENT": "true"}
        environment |= {"WANDB_MODE": config.mode} if config.mode else {}
        environment.pop("WANDB_SERVICE", None)  # a client in this process would take its service down with it
        self._log, self._wait = folder / "wandb" / "ftkit-relay.log", config.wait_seconds + _LOCAL_WORK
        with self._log.open("ab") as errors:
            # With no terminal, the client cannot prompt, and Ctrl-C does not reach it.
            self._relay = subprocess.Popen(
                [sys.executable, "-P", "-m", wandb_relay.__name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=environment,
                start_new_session=True,
            )
        self._tell(json.dumps(dataclasses.asdict(job), default=str))
        self._released = threading.Event()
        threading.Thread(target=self._listen, name="ftkit-wandb", daemon=True).start()

    def close(self, finished: bool) -> None:
        """Tell the relay that the run has ended, and wait a bounded time for it."""
        self._tell(wandb_relay.FINISHED if finished else "")
        with contextlib.suppress(OSError):
            assert self._relay.stdin is not None
            self._relay.stdin.close()
        self._released.wait(self._wait if finished else _AFTER_A_FAILURE)

    def _tell(self, line: str) -> None:
        with contextlib.suppress(OSError):  # `_listen` reports a relay that has died
            assert self._relay.stdin is not None
            self._relay.stdin.write(line.encode() + b"\n")
            self._relay.stdin.flush()

    def _listen(self) -> None:
        """Print the relay's messages until it releases the run or dies."""
        assert self._relay.stdout is not None
        with self._relay.stdout as messages:
            for kind, text in map(json.loads, messages):
                if kind == wandb_relay.RELEASE:
                    break
                (log.warn if kind == wandb_relay.WARNING else log.info)(text)
            else:
                log.warn(f"The W&B client has ended early, which does not harm the run. See {self._log}")
        self._released.set()
        self._relay.wait()
