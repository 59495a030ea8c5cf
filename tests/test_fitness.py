import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from epo_jax import Evolution, build
from epo_jax.agents.genome import Genome
from epo_jax.agents.protocol import Decision
from epo_jax.algorithms import EPO
from epo_jax.data.rollout import collect, start_keys, start_rollout
from epo_jax.population.fitness import Scores
from tests.helpers import tiny
from tests.probes import Timer


class Scripted(struct.PyTreeNode):
    """Gene g plays episodes of `lengths[g]` steps, which are also their returns."""

    lengths: jax.Array

    def for_acting(self):
        return self

    def initial_memory(self, shape):
        return {}

    def with_reward(self, memory, reward):
        return memory

    def noise(self, key, steps, shape):
        return None

    def act(self, params, genome, memory, observation, noise):
        actions = jnp.broadcast_to(self.lengths, observation.shape[:-1])
        return Decision(memory, actions, jnp.zeros(actions.shape), None)


class Game:
    def __init__(self, **changes):
        config = tiny(Timer(), num_genes=3, num_envs=6, rollout_length=4, **changes)
        self.plan = EPO.create(config, devices=1, memory=2**32)
        self.plan = self.plan.replace(
            env=self.plan.env.replace(params=self.plan.env.params.replace(max_steps_in_episode=99))
        )
        self.key = jax.random.key(0)
        starts = start_keys(self.key, (2, 3), config.same_starts)
        self.rollout = start_rollout(self.plan.env, Scripted(None), Genome(), starts)
        self.tally = self.plan.scoring.first_round((2, 3))
        self.scores, self.trajectories = Scores.empty(3), []

    def until_scored(self, lengths):
        """Play to the end of a round, and return how many rollouts that took."""
        for count in range(1, 99):
            self.key, key = jax.random.split(self.key)
            self.scores, self.tally, self.rollout, closed, trajectory = generation(
                self.plan, self.scores, self.tally, self.rollout, jnp.array(lengths), key
            )
            self.trajectories.append(trajectory)
            if closed:
                return count
        raise AssertionError("the round never closed")


@jax.jit
def generation(plan, scores, tally, rollout, lengths, key):
    rollout, trajectory = collect(plan.env, Scripted(lengths), {}, Genome(), rollout, key, 4)
    return *plan.scoring.score(scores, tally, rollout, trajectory, key), trajectory


def test_a_long_episode_is_waited_for_and_scores_higher():
    game = Game(fitness_episodes=2)
    assert game.until_scored([1, 3, 17]) == 9  # two episodes of 17 steps, in rollouts of 4
    np.testing.assert_allclose(game.scores.fitness, [1, 3, 17])


def test_rounds_are_averaged_until_a_selection_and_episodes_under_way_do_not_count():
    game = Game()
    game.until_scored([7, 7, 9])
    # The first gene is 5 steps into an episode, which now ends at 6: neither the old 7 nor 1.
    game.until_scored([1, 3, 11])
    np.testing.assert_allclose(game.scores.fitness, [4, 5, 10])
    game.scores = game.scores.after_selection(True)
    game.until_scored([2, 1, 1])
    np.testing.assert_allclose(game.scores.fitness, [2, 1, 1])


def starts_by_episode(game):
    """For each gene, the starts of the second round's first two episodes in two environments."""
    game.until_scored([1, 2, 5])
    game.trajectories.clear()
    game.until_scored([1, 2, 5])
    trajectory = jax.tree.map(lambda *x: np.concatenate(x), *game.trajectories)
    first_steps = [(trajectory.episode == n).argmax(axis=0) for n in (0, 1)]
    starts = np.take_along_axis(trajectory.observation[..., 0], np.stack(first_steps), axis=0)
    return starts.reshape(4, 3).T


def test_genes_share_their_starts_unless_told_not_to():
    shared = starts_by_episode(Game(fitness_episodes=2))
    assert (shared == shared[0]).all() and len(set(shared[0])) == 4
    assert len(np.unique(starts_by_episode(Game(fitness_episodes=2, same_starts=False)))) == 12


def test_the_fittest_gene_survives_every_selection_in_a_run():
    config = tiny(evolution=Evolution(spread=0))
    init, step = build(config, devices=jax.devices()[:1])
    state, selections = init(jax.random.key(0)), 0
    for _ in range(40):
        before = np.asarray(state.policy.genes)
        state, metrics = step(state)
        kept = (state.policy.genes == before).all(axis=1)
        if metrics["evolved"]:
            selections += 1
            assert np.flatnonzero(kept).tolist() == [state.policy.fittest]
            assert metrics["fitness"][state.policy.fittest] == metrics["fitness"].max()
        else:
            assert kept.all()
    assert selections >= 3
