"""Several runs under one `jax.vmap`, each with a loop and a folder of its own.

All of them always go through the program, so that it is the same one after any of them has stopped
or been resumed, and gives the same bits. What is not wanted of a run is dropped.
"""

import contextlib
import functools
import time
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from epo_jax.algorithms.trainer import AnyState, Trainer
from epo_jax.fingerprints import is_key, raw
from epo_jax.run import devices as pool
from epo_jax.run.interrupts import interruptibly
from epo_jax.run.loop import CHUNK_ROWS, Loop, NonFiniteError, paced

_CHUNK_SECONDS = 1.0  # the host's work between chunks grows with the runs


def run(loops: list[Loop], progress: bool) -> None:
    """Their trainers differ in floats alone. However this ends, what is done is saved."""
    first, count = loops[0], 1
    total, trainers = int(first.trainer.generations), _stacked([x.trainer for x in loops])
    like = first.state
    for loop in loops:
        loop.state = _on_host(loop.state)
    done = sum(loop.done for loop in loops)
    with tqdm(total=total * len(loops), initial=done, unit="gen", disable=not progress) as bar:
        try:
            while not first.signals.caught and (live := [x for x in loops if x.is_live]):
                # A kill between two runs' saves leaves some behind, and they catch up first.
                done, ahead, *_ = *sorted({loop.done for loop in live}), total
                began, count = time.perf_counter(), min(count, ahead - done)
                states = _with_keys(_stacked([loop.state for loop in loops]), like)
                states = states.replace(generation=np.int32(done))
                advance = functools.partial(_advance, first.devices, trainers, states, count)
                states, tables = _on_host(interruptibly(advance))
                for index, loop in enumerate(loops):
                    if loop.is_live and loop.done == done:
                        with contextlib.suppress(NonFiniteError):
                            loop.accept(_member(states, index), _member(tables, index), count)
                        loop.agree(count, stop=False)  # which saves, and hears of a preemption
                        bar.update(count)
                count = paced(count, began, _CHUNK_SECONDS)
        finally:
            for loop in loops:
                loop.save()
    for loop in loops:
        loop.state = jax.device_put(_with_keys(loop.state, like))


def _advance(devices: pool.Devices, trainers: Trainer, states: AnyState, count: int) -> Any:
    # The generation is not mapped, so that what happens only in some stays a branch.
    def advance(trainer: Trainer, state: AnyState) -> Any:
        state = state.replace(generation=states.generation)
        return pool.advance(devices, trainer, state, count, CHUNK_ROWS)

    return jax.vmap(advance)(trainers, states.replace(generation=None))


def _on_host(tree: Any) -> Any:
    return jax.device_get(jax.tree.map(raw, tree))


def _with_keys(tree: Any, like: Any) -> Any:
    return jax.tree.map(
        lambda x, old: jax.random.wrap_key_data(x) if is_key(old) else x, tree, like
    )


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *x: (jax.numpy if is_key(x[0]) else np).stack(x), *trees)


def _member(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], tree)
