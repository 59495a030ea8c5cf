"""estorch's ES in one process, on Gymnasium's version of the environment."""

import sys
import types
from unittest import mock

import gymnasium
import numpy as np
import torch


def load_estorch() -> types.ModuleType:
    """It needs MPI only for more processes, and a name that numpy has dropped."""
    world = types.SimpleNamespace(
        Get_rank=lambda: 0, Get_size=lambda: 1, bcast=lambda *_, **__: None
    )
    sys.modules["mpi4py"] = mock.Mock(MPI=mock.Mock(COMM_WORLD=world))
    np.int = int
    from estorch import estorch

    return estorch


class Agent:
    def __init__(self, env: gymnasium.Env) -> None:
        self.env, self.steps = env, 0

    def rollout(self, policy: torch.nn.Module) -> float:
        (observation, _), total, ended = self.env.reset(), 0.0, [False]
        while not any(ended):
            action = int(policy(torch.from_numpy(observation)).argmax())
            observation, reward, *ended, _ = self.env.step(action)
            total, self.steps = total + reward, self.steps + 1
        return total


def prepare(env: str, population: int, sigma: float):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    agent = Agent(gymnasium.make(env, disable_env_checker=True))
    features, actions = agent.env.observation_space.shape[0], int(agent.env.action_space.n)

    def network() -> torch.nn.Module:
        dense, tanh = torch.nn.Linear, torch.nn.Tanh()
        return torch.nn.Sequential(
            dense(features, 64), tanh, dense(64, 64), tanh, dense(64, actions)
        )

    strategy = load_estorch().ES(
        network, lambda: agent, torch.optim.Adam, population, sigma, optimizer_kwargs={"lr": 0.01}
    )
    strategy.log = lambda: None

    def run(generations: int) -> int:
        agent.steps = 0
        strategy.train(generations)
        return agent.steps

    return run
