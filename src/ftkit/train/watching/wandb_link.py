"""The run's side of Weights & Biases: which W&B run it is, and starting and ending the relay."""

import contextlib
import dataclasses
import json
import os
import re
import secrets
import subprocess
import sys
import threading
from typing import Any

from ftkit.config.tracking import WandbConfig
from ftkit.plan.plan import Plan
from ftkit.runtime import log
from ftkit.train.run import Run
from ftkit.train.watching import wandb_relay
from ftkit.train.watching.lines import read_samples

_IN_MANIFEST = "wandb run"  # among the fingerprints
_LOCAL_WORK = 120  # seconds for the relay to start and to write its files, on the slowest machine
_AFTER_A_FAILURE = 1.5  # seconds, within the watch's grace. The relay finishes alone.


def is_on(config: WandbConfig) -> bool:
    return bool(config.project) and (config.mode or os.environ.get("WANDB_MODE")) != "disabled"


def earlier_run(run: Run) -> dict[str, Any]:
    """The W&B run that the checkpoint's steps were logged to. It is the checkpoint's word, so it routes nothing."""
    return _checked(run.checkpoint.manifest.fingerprints.get(_IN_MANIFEST) if run.checkpoint else None)


def _checked(identity: Any) -> dict[str, Any]:
    whole = isinstance(identity, dict) and all(isinstance(identity.get(key), str) for key in ("id", "project", "name"))
    return identity if whole and re.fullmatch(r"\w[\w.-]{0,127}", identity["id"]) else {}


def _identity(run: Run) -> dict[str, Any]:
    """An earlier run is continued only in the project that the user names now, and unless given another name."""
    config, file = run.config.wandb, run.output.folder / "wandb" / "ftkit-run.json"
    candidates = [earlier_run(run)]
    with contextlib.suppress(OSError, ValueError):  # a start that saved no checkpoint
        candidates.append(_checked(json.loads(file.read_bytes())))
    given_id, name = os.environ.get("WANDB_RUN_ID"), config.name or os.environ.get("WANDB_NAME")
    asked = {"project": config.project, "entity": config.entity, "name": name, "id": given_id}
    fits = (each for each in candidates if all(not value or each.get(key) == value for key, value in asked.items()))
    fresh = {"id": given_id or secrets.token_hex(6), "name": name or run.output.folder.resolve().name}
    identity = next(fits, asked | fresh)
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(identity) + "\n")
    return identity


class WandbLink:
    def __init__(self, run: Run, plan: Plan) -> None:
        config, folder = run.config.wandb, run.output.folder.absolute()
        identity = run.fingerprints[_IN_MANIFEST] = _identity(run)
        settings = dataclasses.asdict(dataclasses.replace(run.config, output_dir=str(folder)))
        job = wandb_relay.Job(
            folder=str(folder),
            project=str(config.project),
            entity=config.entity,
            id=identity["id"],
            name=identity["name"],
            config=settings | {"plan": {"ranks": run.world.size} | {key: value for key, value, _ in plan.choices}},
            old_metrics=len(run.output.metrics),
            old_samples=len(read_samples(folder)),
            continues=identity["id"] == earlier_run(run).get("id"),
            log_adapter=config.log_adapter,
            wait_seconds=config.wait_seconds,
        )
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
