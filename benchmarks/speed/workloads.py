"""The work that is timed, by name."""

import dataclasses

import optax

from epo_jax import (
    SPR,
    VAE,
    Augment,
    Config,
    Curiosity,
    Diversity,
    ESConfig,
    Evolution,
    Firefly,
    GeneLearning,
    Master,
    Network,
    Options,
    PowerLaw,
    PretrainConfig,
    SACConfig,
    ShrinkAndPerturb,
    preset,
)
from epo_jax.presets import PLAIN

change = dataclasses.replace


def both(**shape) -> dict[str, Network]:
    return {"actor": Network(**shape), "critic": Network(**shape)}


def as_peers(**settings) -> Config:
    """With the peers' learner and no observation statistics, in place of our own defaults."""
    return Config(**PLAIN | {"normalize_observations": False} | settings)


def plain_ppo(env: str, envs: int, length: int, epochs: int, minibatches: int) -> Config:
    return as_peers(
        env=env, num_envs=envs, rollout_length=length, epochs=epochs, minibatches=minibatches,
        num_genes=1, value_loss="mse",
    )  # fmt: skip


def for_rejax(config: Config, seeds: int = 1) -> dict:
    sizes = {"envs": config.num_envs, "length": config.rollout_length, "epochs": config.epochs}
    sizes |= {"minibatches": config.minibatches, "seeds": seeds}
    return {"env": config.env, "normalize": config.normalize_observations, **sizes}


NARROW = as_peers(
    env="Acrobot-v1", num_genes=16, gene_size=32, num_envs=128, rollout_length=128, epochs=2,
    minibatches=8, value_bins=250, **both(torso="lime"),
)  # fmt: skip
TORCH = {
    "narrow": NARROW,
    "wide": change(
        NARROW,
        actor=Network(torso="lime", width=256),
        critic=Network(torso="lime", width=256, depth=3),
    ),
}
REJAX = {
    "CartPole 4 × 128": plain_ppo("CartPole-v1", 4, 128, 4, 4),
    "CartPole 128 × 128": plain_ppo("CartPole-v1", 128, 128, 4, 8),
    "CartPole 2048 × 32": plain_ppo("CartPole-v1", 2048, 32, 2, 8),
    "Breakout 64 × 128": plain_ppo("Breakout-MinAtar", 64, 128, 4, 8),
    # Nothing was tuned on these two.
    "Pendulum 512 × 20": plain_ppo("Pendulum-v1", 512, 20, 3, 5),
    "SpaceInvaders 200 × 50": plain_ppo("SpaceInvaders-MinAtar", 200, 50, 2, 4),
}


def plain_sac(env: str, width: int, batch: int) -> SACConfig:
    networks = both(width=width, activation="relu", layer_norm=False)
    return SACConfig(
        env=env, num_envs=16, batch_size=batch, normalize_observations=False, **networks
    )


def for_rejax_sac(config: SACConfig) -> dict:
    sizes = {"envs": config.num_envs, "length": config.rollout_length, "updates": config.updates}
    sizes |= {"batch": config.batch_size, "buffer": config.buffer_size, "width": config.actor.width}
    return {"env": config.env, **sizes}


SAC = {
    "SAC on CartPole, 64 wide": plain_sac("CartPole-v1", 64, 128),
    "SAC on Acrobot, 256 wide": plain_sac("Acrobot-v1", 256, 256),
}
STRATEGIES = {f"ES on {env}": ESConfig(env=env) for env in ("CartPole-v1", "Acrobot-v1")}

# Each option on a quarter of the narrow workload's batch, and what turns it on in torch.
OPTION_BASE = change(NARROW, rollout_length=32, minibatches=2)
OPTIONS = {
    "none": ({}, {}),
    "diversity": ({"diversity": Diversity()}, {"use_diversity_discr": True}),
    "sampled latents": ({"sampled_latents": True}, {"latent_mode": "fixed"}),
    "SPR": ({"spr": SPR()}, {"use_hidden_spr": True}),
    "trainable genes, spread loss": (
        {"gene_learning": GeneLearning(spread_weight=0.1)},
        {"pool": {"frozen_latents": False}, "diversity_aux_loss_weight": 0.1},
    ),
    "islands, power law, unit genes": (
        {"evolution": Evolution(islands=2, power_law=PowerLaw()), "unit_genes": True},
        {"pool": {"num_islands": 2, "fast_genetic_algorithm": True, "l2norm_latent": True}},
    ),
    "value clipping": ({"value_clip": "improved"}, {"clip_value": True}),
    "critic EMA": ({"critic_ema": 0.95}, {"use_critic_ema": True}),
    "shrink and perturb": (
        {"shrink_and_perturb": ShrinkAndPerturb(every=2)},
        {"shrink_and_perturb_every": 2},
    ),
    "uneven clip": ({"clip_high": 0.3}, {"actor_loss_kwargs": {"eps_clip": (0.2, 0.3)}}),
    "firefly, dual clip": ({"evolution": Evolution(firefly=Firefly()), "dual_clip": 3}, None),
    "own optimiser": ({"optimizer": optax.adam}, None),
}

# Each part on the default settings.
PENDULUM, BREAKOUT = Config(env="Pendulum-v1"), Config(env="Breakout-MinAtar")
PARTS = {
    "Pendulum": PENDULUM,
    "Pendulum, one gene": change(PENDULUM, num_genes=1),
    "Pendulum, always exploring": change(PENDULUM, evolution=None),
    "Pendulum, no traits": change(PENDULUM, traits=None),
    "Pendulum, Beta head": change(PENDULUM, continuous_head="beta"),
    "Pendulum, the paper's master": change(PENDULUM, master=Master()),
    "Pendulum, AdamW": change(PENDULUM, muon=False, minibatches=4),
    "Pendulum, no layer norms": change(PENDULUM, **both(layer_norm=False)),
    "Pendulum, GRU": change(PENDULUM, **both(memory="gru")),
    "Pendulum, LSTM": change(PENDULUM, **both(memory="lstm")),
    "Pendulum, bfloat16": change(PENDULUM, **both(dtype="bfloat16")),
    **{
        f"Pendulum, {method}": change(PENDULUM, curiosity=Curiosity(method=method))
        for method in ("rnd", "icm", "micm", "disagreement")
    },
    "Breakout": BREAKOUT,
    "Breakout, one gene": change(BREAKOUT, num_genes=1),
    "Breakout, always exploring": change(BREAKOUT, evolution=None),
    "Breakout, conv": change(BREAKOUT, **both(encoder="conv")),
    "Breakout, conv, crop": change(BREAKOUT, augment=Augment(), **both(encoder="conv")),
}

# The other agents, on their defaults. Each group starts with what they are to be held against.
CATCH = Config(env="Catch-bsuite", augment=Augment(), **both(encoder="conv", latents=128))
AGENT_GROUPS = {
    "on Pendulum": {
        "Pendulum, the default": PENDULUM,
        "Pendulum, options": change(PENDULUM, options=Options()),
        "Pendulum, NDIGO": change(PENDULUM, curiosity=Curiosity(method="ndigo")),
    },
    "on Catch": {
        "Catch, RAD": CATCH,
        "Catch, RAD with a VAE": change(CATCH, vae=VAE()),
        "Catch, SAC": SACConfig(env=CATCH.env, num_envs=16),
        "Catch, SAC-AE": SACConfig(env=CATCH.env, num_envs=16, decoder="deterministic"),
        "Catch, a VAE": PretrainConfig(env=CATCH.env),
        "Catch, an inverse model": PretrainConfig(env=CATCH.env, method="inverse"),
    },
}
AGENTS = {name: config for group in AGENT_GROUPS.values() for name, config in group.items()}

# Sizes that need an accelerator.
LARGE = {
    "CartPole 16384 × 32": plain_ppo("CartPole-v1", 16384, 32, 2, 8),
    "Breakout 4096 × 32": plain_ppo("Breakout-MinAtar", 4096, 32, 2, 8),
}
WITH_STATISTICS = {
    f"{name}, statistics": change(config, normalize_observations=True)
    for name, config in (REJAX | LARGE).items()
}
# Playground's own sizes for brax's PPO.
BRAX = {
    "CartpoleSwingup 2048 × 480": change(
        plain_ppo("playground:CartpoleSwingup", 2048, 480, 16, 32),
        normalize_observations=True,
        actor=Network(width=32, depth=4, activation="silu", layer_norm=False),
        critic=Network(width=256, depth=5, activation="silu", layer_norm=False),
    )
}
ON_A_CARD = {
    "Breakout, 4096 environments": change(BREAKOUT, num_envs=4096),
    "CartpoleSwingup, 4096 environments": Config(env="playground:CartpoleSwingup", num_envs=4096),
    "the paper's sizes": change(
        preset("playground:CartpoleSwingup", "paper"),
        num_envs=24_576,
        **both(width=(512, 256, 128), activation="elu", conditioning="concat", layer_norm=False),
    ),
}

BASE = REJAX["CartPole 2048 × 32"]
SWEEPS = {
    "environments": {n: change(BASE, num_envs=n) for n in (64, 640, 2048, 16384)},
    "genes": {n: change(BASE, num_genes=n) for n in (1, 8, 64, 256)},
    "rollout length": {n: change(BASE, rollout_length=n) for n in (32, 320)},
    "width": {n: change(BASE, **both(width=n, layer_norm=False)) for n in (64, 256)},
}

CONFIGS = {
    **TORCH,
    **REJAX,
    **LARGE,
    **WITH_STATISTICS,
    **BRAX,
    **ON_A_CARD,
    **STRATEGIES,
    **SAC,
    **AGENTS,
    **{name: change(OPTION_BASE, **ours) for name, (ours, _) in OPTIONS.items()},
    **PARTS,
    **{f"{name} {n}": config for name, sweep in SWEEPS.items() for n, config in sweep.items()},
}
