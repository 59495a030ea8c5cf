"""Recurrent layers."""

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from epo_jax.networks.config import Network
from epo_jax.networks.layers import Dense, weights, zeros
from epo_jax.ops.linalg import matmul


class RecurrentInput(NamedTuple):
    """What a recurrent network reads besides its observations."""

    state: Array  # before the first step
    previous: Array  # each step's previous action and reward
    first: Array | None = None  # [time, ...]: where episodes start. None: one step, no time axis


def state_size(network: Network) -> int:
    return network.widths[-1] * {None: 0, "gru": 1, "lstm": 2}[network.memory]


class RecurrentLayer(nn.Module):
    """A GRU or an LSTM. Returns its output and its state after each step."""

    network: Network

    @nn.compact
    def __call__(self, hidden: Array, recurrent: RecurrentInput) -> tuple[Array, Array]:
        width, dtype = self.network.widths[-1], self.network.dtype
        cell, gates = (_gru, 3) if self.network.memory == "gru" else (_lstm, 4)
        # All steps' inputs in one product: only the state's is left in the loop.
        inputs = jnp.concatenate([hidden, recurrent.previous], axis=-1)
        drives = Dense(gates * width, dtype=dtype, name="input")(inputs)
        kernel = weights(self, "kernel", (width, gates * width), 1 / math.sqrt(width))
        bias = self.param("bias", zeros, (gates * width,))

        def step(state: Array, drive: Array) -> Array:
            return cell(state, drive, matmul(state[:, :width], kernel, dtype) + bias)

        def restart_and_step(state: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
            state = step(jnp.where(now[1], 0.0, state), now[0])
            return state, state

        start = recurrent.state.reshape(-1, recurrent.state.shape[-1])
        drives = drives.reshape(-1, start.shape[0], gates * width)
        if recurrent.first is None:
            states = step(start, drives[0])
        else:
            first = recurrent.first.reshape(len(drives), -1, 1)
            states = jax.lax.scan(restart_and_step, start, (drives, first))[1]
        states = states.reshape(*hidden.shape[:-1], start.shape[-1])
        return states[..., :width], states


def _gru(state: Array, drive: Array, feedback: Array) -> Array:
    width = state.shape[-1]
    reset, keep = jnp.split(nn.sigmoid((drive + feedback)[:, : 2 * width]), 2, axis=-1)
    candidate = jnp.tanh(drive[:, 2 * width :] + reset * feedback[:, 2 * width :])
    return candidate + keep * (state - candidate)


def _lstm(state: Array, drive: Array, feedback: Array) -> Array:
    """The state is the output and the cell, side by side."""
    write, keep, candidate, read = jnp.split(drive + feedback, 4, axis=-1)
    cell = jnp.split(state, 2, axis=-1)[1]
    cell = nn.sigmoid(keep) * cell + nn.sigmoid(write) * jnp.tanh(candidate)
    return jnp.concatenate([nn.sigmoid(read) * jnp.tanh(cell), cell], axis=-1)
