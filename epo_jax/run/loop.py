"""The loop on the host: chunks of generations, with logging and saving between them."""

import functools
import inspect
import signal
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tqdm.auto import tqdm

from epo_jax.agents.policy import Policy
from epo_jax.algorithms.common import FAULTS
from epo_jax.algorithms.trainer import AnyState, Trainer
from epo_jax.run import devices as pool
from epo_jax.run.hosts import Hosts, preempted
from epo_jax.run.interrupts import Signals, interruptibly
from epo_jax.store.tables import Table

Callback = Callable[..., bool | None]

CHUNK_ROWS = 256  # the most generations between two returns to the host
_CHUNK_SECONDS = 0.25  # long enough to hide dispatch, short enough for the bar and Ctrl-C
_NEWS = {
    "lost_episodes": "An episode was lost to a NaN or an infinity from the environment.",
    "capped_episodes": "An episode was cut short at the cap. max_episode_steps sets it.",
}


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity stopped a run. The message gives the generation and the source."""


class Recording(NamedTuple):
    """Where a run goes as it runs. All processes call both functions."""

    write: Callable[[Table], None]
    save: Callable[[AnyState, Table], None]  # with the metrics since the last save
    seconds: float  # between saves


class Loop:
    """A run under way. `state` and the chunks of metrics always tell of the same generations."""

    def __init__(
        self,
        devices: pool.Devices,
        trainer: Trainer,
        state: AnyState,
        earlier: Table | None,
        recording: Recording | None,
        signals: Signals,
    ) -> None:
        self.devices, self.trainer, self.recording, self.signals = (
            devices,
            trainer,
            recording,
            signals,
        )
        self.hosts = Hosts(devices)
        self.state, self.chunks = state, [earlier] if earlier else []
        self.saved_chunks = len(self.chunks)
        self.done, self.saved_at = int(state.generation), time.perf_counter()
        self.untold = dict(_NEWS)
        self.fault: NonFiniteError | None = None
        self._after_fault: list[Table] = []

    @property
    def is_live(self) -> bool:
        return self.fault is None and self.done < int(self.trainer.generations)

    @property
    def policy(self) -> Policy:
        """Free of the training devices, so that it goes wherever its inputs are."""
        return jax.device_put(jax.device_get(self.state.policy))

    @property
    def metrics(self) -> Table:
        """With the rows up to any fault, which go past `state`."""
        return _joined(self.chunks + self._after_fault)

    def run(self, callback: Callback | None, progress: bool) -> None:
        """Go on to the last generation. However that ends, what is done is saved."""
        size, total = self.trainer.steps_per_generation or 1, int(self.trainer.generations)
        unit = "step" if self.trainer.steps_per_generation else "gen"
        hidden = not (progress and self.hosts.is_first)
        bar = tqdm(
            total=total * size, initial=self.done * size, unit=unit, unit_scale=True, disable=hidden
        )
        count, stop, error = 1, False, None
        call = None if callback is None else self._with_policy(callback)
        try:
            while self.done < total and not stop:
                began = time.perf_counter()
                arguments = self.devices, self.trainer, self.state, count, CHUNK_ROWS
                advance = functools.partial(pool.advance, *arguments)
                chunk = self.accept(*interruptibly(advance), count)
                wanted = min(paced(count, began, _CHUNK_SECONDS), total - self.done)
                bar.set_postfix({"return": f"{chunk['episode_return'][-1]:.4g}"}, refresh=False)
                bar.update(count * size)
                try:
                    row = {name: rows[0] for name, rows in chunk.items()}
                    asked = call is not None and _is_true(call(row))
                except Exception as raised:  # other hosts must hear of it before they can save
                    asked, error = True, raised
                # A callback may stop the run after any generation, so it gets them one by one.
                count, stop = self.agree(wanted if call is None else 1, asked)
        except BaseException:
            if self.hosts.count == 1:  # the others would not know to join in
                self.save()
            raise
        finally:
            bar.close()
        self.save()
        if error is not None:
            raise error

    def accept(self, state: AnyState, table: Any, count: int) -> Table:
        """Take in the next `count` generations, and return their metrics, or raise their fault."""
        chunk = {name: rows[:count].copy() for name, rows in jax.device_get(table).items()}
        chunk = with_steps(self.trainer, chunk, self.chunks[-1]["steps"][-1] if self.chunks else 0)
        with self.signals.shielded():
            if self.recording:
                self.recording.write(chunk)
            for row in np.flatnonzero(chunk["fault"])[:1].tolist():
                self._after_fault = [{name: rows[: row + 1] for name, rows in chunk.items()}]
                self.fault = _fault(chunk, row, self.done)
                raise self.fault
            self.state, self.done = state, self.done + count
            self.chunks.append(chunk)
        for name in [name for name in self.untold if np.any(chunk.get(name))]:
            warnings.warn(f"{self.untold.pop(name)} The metric {name} counts them.", stacklevel=4)
        return chunk

    def _with_policy(self, callback: Callback) -> Callback:
        """One that needs a `policy` gets the current one."""
        parameters = {} if inspect.isbuiltin(callback) else inspect.signature(callback).parameters
        if "policy" in parameters and parameters["policy"].default is inspect.Parameter.empty:
            return lambda row: callback(row, policy=self.policy)
        return callback

    def agree(self, count: int, stop: bool) -> tuple[int, bool]:
        """Settle with the other hosts on the next chunk's length, on saving, and on stopping."""
        caught = self.signals.caught or signal.SIGTERM * preempted()
        shortest, stopped, any_due, caught = self.hosts.largest(-count, stop, self._is_due, caught)
        self.signals.caught = self.signals.caught or caught  # another host's signal is ours too
        if any_due:
            self.save()
        return -shortest, bool(stopped or caught)

    @property
    def _is_due(self) -> bool:
        return bool(
            self.recording and time.perf_counter() - self.saved_at >= self.recording.seconds
        )

    def save(self) -> None:
        if self.recording and (unsaved := self.chunks[self.saved_chunks :]):
            with self.signals.shielded():
                self.chunks[self.saved_chunks :] = [_joined(unsaved)]
                self.recording.save(self.state, self.chunks[-1])
                self.saved_chunks = len(self.chunks)
            self.saved_at = time.perf_counter()


def paced(count: int, began: float, seconds: float) -> int:
    """The generations that fit into `seconds`, if `count` of them have just run since `began`."""
    return min(max(int(count * seconds / (time.perf_counter() - began)), 1), CHUNK_ROWS)


def run_mapped(devices: pool.Devices, trainer: Trainer, state: AnyState) -> tuple[AnyState, Any]:
    """A whole run under a plain `jax.vmap`: in chunks too, so that Ctrl-C is heard between them."""
    chunks, left, count = [], int(trainer.generations), 1
    while left:
        began, count = time.perf_counter(), min(count, left)
        state, table = pool.advance(devices, trainer, state, count, CHUNK_ROWS)
        jax.block_until_ready(state.generation)  # which all members share, so it is a plain array
        quick = time.perf_counter() - began < _CHUNK_SECONDS
        chunks.append(_first_rows(table, count))
        left -= count
        if quick:  # few sizes, since cutting out each is compiled
            count = min(4 * count, CHUNK_ROWS)
    return state, jax.tree.map(lambda *rows: jnp.concatenate(rows), *chunks)


@jax.jit(static_argnums=1)
def _first_rows(table: Any, count: int) -> Any:
    return jax.tree.map(lambda rows: rows[:count], table)


def with_steps(trainer: Trainer, rows: Any, before: Any, dtype: Any = np.int64) -> Any:
    """Add the running count of steps. On the host it may pass what JAX's int32 holds."""
    rows = dict(rows)
    new = rows.pop("new_steps", np.full(len(rows["fault"]), trainer.steps_per_generation))
    return rows | {"steps": before + new.astype(dtype).cumsum()}


def _joined(chunks: list[Table]) -> Table:
    if len(chunks) == 1:
        return chunks[0]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _fault(chunk: Table, row: int, done: int) -> NonFiniteError:
    losses = [name for name in chunk if "loss" in name and not np.isfinite(chunk[name][row])]
    source = FAULTS[chunk["fault"][row]]
    if source != FAULTS[-1]:
        source += " from the environment, and no episode gets through without one"
    elif losses:
        source = " and ".join(losses)
    return NonFiniteError(f"Generation {done + row + 1} has a NaN or an infinity in {source}.")


def _is_true(answer: Any) -> bool:
    """Only a boolean counts: a logger that returns its count of characters must not end a run."""
    return getattr(answer, "dtype", type(answer)) == bool and bool(answer)  # noqa: E721
