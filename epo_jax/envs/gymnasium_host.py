"""The live Gymnasium environments behind a compiled program."""

import contextlib
import copy
import functools
import itertools
import logging
import threading
from collections.abc import Iterator
from typing import Any

import gymnasium
import jax
import numpy as np

from epo_jax.envs.protocol import TimeStep
from epo_jax.settings import ConfigError

ENDED = -1


class ClosedError(ValueError):
    """A state whose environment has moved on."""


def _is_news(record: logging.LogRecord) -> bool:
    """After Ctrl-C, closing its environments is how a generation under way is ended."""
    return not (record.exc_info and isinstance(record.exc_info[1], ClosedError))


logging.getLogger("jax._src.callback").addFilter(_is_news)


class Host:
    """A state on the device is a ticket for a live environment, good for one step."""

    def __init__(self, make: functools.partial[gymnasium.Env], blank: Any, action: Any) -> None:
        self.make, self.blank, self.action = make, blank, action  # an example of each
        self.idle: list[gymnasium.Env] = []
        self.live: dict[int, gymnasium.Env] = {}
        self.tickets = itertools.cycle(range(2**31))
        self.error: Exception | None = None
        self._lock, self._users, self._foreign = threading.Lock(), 0, set[int]()

    def reset(self, seed: np.ndarray, needed: np.ndarray) -> tuple[Any, ...]:
        if not needed:
            return ENDED, self.blank
        try:
            env = self.idle.pop()  # devices call at the same time, so no test comes first
        except IndexError:
            env = self.make()
        return self._keep(env), env.reset(seed=int(seed))[0]

    def step(self, ticket: np.ndarray, action: Any) -> tuple[Any, ...]:
        if ticket == ENDED:
            return ENDED, TimeStep(self.blank, 0.0, True, False)
        env = self.live.pop(int(ticket), None)
        if env is None:
            raise ClosedError(
                "A state of a Gymnasium environment can be stepped only once, and not after the "
                "`train` that made it has returned."
            )
        try:
            observation, reward, terminated, truncated, _ = env.step(self.typed(action))
            reward, terminated, truncated = map(_one_number, (reward, terminated, truncated))
        except Exception:
            self.idle.append(env)
            raise
        if terminated or truncated:
            observation = copy.deepcopy(observation)  # another device may reset it at once
            self.idle.append(env)
            return ENDED, TimeStep(observation, reward, terminated, truncated)
        return self._keep(env), TimeStep(observation, reward, terminated, truncated)

    def typed(self, action: Any) -> Any:
        """An action, or a batch, in the NumPy types of the action space."""
        if isinstance(self.action, np.generic | np.ndarray):
            return np.array(action, self.action.dtype)[()]
        return jax.tree.map(lambda x, like: np.array(x, like.dtype)[()], action, self.action)

    def release(self, tickets: Any) -> None:
        """The episodes of these tickets will not be stepped again."""
        envs = (self.live.pop(int(ticket), None) for ticket in np.ravel(tickets))
        self.idle.extend(env for env in envs if env is not None)

    def close_idle(self) -> None:
        while True:
            try:
                env = self.idle.pop()
            except IndexError:
                return
            env.close()

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Close the environments that the block starts, and give their errors as they were raised.

        Blocks can overlap, as when a callback evaluates. The last one to end does the closing.
        """
        with self._lock:
            if not self._users:
                self._foreign, self.error = set(self.live), None
            self._users += 1
        try:
            yield
        except Exception:
            if self.error is None:
                raise
            raise self.error from None  # JAX hands on only its text
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self.release(list(set(self.live) - self._foreign))
                    self.close_idle()

    def filmed(self) -> gymnasium.Env:
        """A new environment whose `render` returns pixels."""
        env = self.make()
        if env.render_mode == "rgb_array":
            return env
        env.close()
        if "rgb_array" not in env.metadata.get("render_modes", ()):
            raise ValueError("This environment was not made with render_mode='rgb_array'.")
        if self.make.func is gymnasium.make:
            return self.make(render_mode="rgb_array")
        # Most read the mode when they draw. Making a new one from the spec would lose any edits.
        env = self.make()
        env.unwrapped.render_mode = "rgb_array"
        return env

    def _keep(self, env: gymnasium.Env) -> int:
        ticket = next(self.tickets)
        self.live[ticket] = env
        return ticket


def _one_number(value: Any) -> Any:
    if not isinstance(value, np.ndarray | list | tuple | jax.Array):
        return value
    if np.size(value) != 1:
        raise ConfigError(
            f"env's step gave {value!r} as its reward or as an ending. One number would work."
        )
    return np.asarray(value).item()
