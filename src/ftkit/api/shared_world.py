"""The process groups of the models that are open. A notebook may open a second model before it closes the first."""

import atexit
import contextlib
import sys
from datetime import timedelta

from ftkit.config.schema import Config
from ftkit.runtime.world import World, join_world


class SharedWorld:
    """Joins the ranks for the first model, and leaves them when the last one is closed, or when Python exits."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._worlds: dict[str, World] = {}  # by the key `device`
        self._users = 0

    def acquire(self, config: Config) -> World:
        """Return the world for a model, which must call `release` once."""
        if config.device not in self._worlds:
            timeout = timedelta(minutes=config.parallel.timeout_minutes)
            self._worlds[config.device] = self._stack.enter_context(join_world(config.device, timeout))
            atexit.unregister(self._at_exit)
            atexit.register(self._at_exit)  # last, so that it runs before torch's own
        self._users += 1
        return self._worlds[config.device]

    def release(self, error: BaseException | None = None) -> None:
        """Give the world back. An `error` that ends the last model's use ends it on the other ranks too."""
        self._users -= 1
        if not self._users:
            self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        self._worlds.clear()
        self._stack.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)

    def _at_exit(self) -> None:
        """Wait for the other ranks, unless this one ends with an exception that nothing has caught."""
        with contextlib.suppress(Exception):  # Python has printed that exception already
            self._leave(getattr(sys, "last_value", None))


shared_world = SharedWorld()
