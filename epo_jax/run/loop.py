"""The loop on the host: chunks of generations, with logging and saving between them."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from epo_jax.algorithms.common import FAULTS, BasePlan
from epo_jax.run import devices as pool
from epo_jax.run import hosts
from epo_jax.run.tables import Table

Callback = Callable[[dict[str, Any]], bool | None]

CHUNK_ROWS = 256  # the most generations between two returns to the host
_CHUNK_SECONDS = 0.25  # long enough to hide dispatch, short enough for the bar and Ctrl-C


class NonFiniteError(FloatingPointError):
    """A NaN or an infinity stopped a run. The message gives the generation and the source."""


class Recording(NamedTuple):
    """Where a run goes as it runs. All processes call both functions."""

    write: Callable[[Table], None]
    save: Callable[[pool.State, Table], None]
    seconds: float  # between saves


def run(
    devices: pool.Devices,
    plan: BasePlan,
    state: pool.State,
    earlier: Table | None,
    callback: Callback | None,
    progress: bool,
    recording: Recording | None,
) -> tuple[pool.State, Table]:
    """Go on from `state`, whose metrics so far are `earlier`, to the plan's last generation."""
    chunks = [earlier] if earlier else []
    done, total, count, stop = int(state.generation), int(plan.generations), 1, False
    size, unit = plan.steps_per_generation or 1, "step" if plan.steps_per_generation else "gen"
    hidden = not (progress and hosts.is_first())
    bar = tqdm(total=total * size, initial=done * size, unit=unit, unit_scale=True, disable=hidden)
    saved_at = time.perf_counter()
    with _held_signals(recording is not None) as signals, bar:
        while done < total and not stop:
            began = time.perf_counter()
            state, table = pool.advance(devices, plan, state, count, CHUNK_ROWS, donate=True)
            chunk = {name: rows[:count].copy() for name, rows in jax.device_get(table).items()}
            chunk = with_steps(plan, chunk, chunks[-1]["steps"][-1] if chunks else 0)
            paced = int(count * _CHUNK_SECONDS / (time.perf_counter() - began))
            chunks.append(chunk)
            if recording:
                recording.write(chunk)
            _check_finite(chunk, done)
            done += count
            bar.set_postfix({"return": f"{chunk['episode_return'][-1]:.4g}"}, refresh=False)
            bar.update(count * size)

            # A callback may stop the run after any generation, so it gets them one by one.
            asked = callback and _is_true(callback({name: rows[0] for name, rows in chunk.items()}))
            count = 1 if callback else min(max(paced, 1), CHUNK_ROWS, total - done)
            due = recording and time.perf_counter() - saved_at >= recording.seconds
            votes = hosts.largest(-count, bool(asked), bool(due), max(signals, default=0))
            count, stop = -votes[0], bool(votes[1] or votes[3])
            if votes[3]:  # another host's signal is ours too
                signals[:] = votes[3:]
            if recording and (votes[2] or stop or done == total):
                chunks = [_joined(chunks)]
                recording.save(state, chunks[0])
                saved_at = time.perf_counter()
    return state, _joined(chunks)


def with_steps(plan: BasePlan, rows: Any, before: Any, dtype: Any = np.int64) -> Any:
    """Add the running count of steps. On the host it may pass what JAX's int32 holds."""
    rows = dict(rows)
    new = rows.pop("new_steps", np.full(len(rows["fault"]), plan.steps_per_generation))
    return rows | {"steps": before + new.astype(dtype).cumsum()}


def _joined(chunks: list[Table]) -> Table:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _check_finite(chunk: Table, done: int) -> None:
    for row in np.flatnonzero(chunk["fault"])[:1]:
        losses = [name for name in chunk if "loss" in name and not np.isfinite(chunk[name][row])]
        source = FAULTS[chunk["fault"][row]]
        if source != FAULTS[-1]:
            source += " from the environment"
        elif losses:
            source = " and ".join(losses)
        raise NonFiniteError(f"Generation {done + row + 1} has a NaN or an infinity in {source}.")


def _is_true(answer: Any) -> bool:
    """Only a boolean counts: a logger that returns its count of characters must not end a run."""
    return getattr(answer, "dtype", type(answer)) == bool and bool(answer)  # noqa: E721


@contextlib.contextmanager
def _held_signals(hold: bool) -> Iterator[list[int]]:
    """Note a Ctrl-C or SIGTERM, and deliver it when the block ends. A second is not held."""
    caught: list[int] = []
    before: dict[int, Any] = {}

    def release() -> None:
        while before:
            signal.signal(*before.popitem())

    def note(number: int, frame: Any) -> None:
        caught[:] = [number]
        release()

    if hold and threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                before[number] = signal.signal(number, note)
    try:
        yield caught
    finally:
        release()
    if caught:
        signal.raise_signal(caught[0])
