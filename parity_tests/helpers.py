import jax
import numpy as np
import torch

from epo_jax.algorithms import EPO


def randomize(module):
    """Move every parameter: FiLM's start at zero and norms' at one, which would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) * 0.5 / np.sqrt(parameter.shape[-1])
    return module


def weights(module):
    return {name: value.detach().numpy().copy() for name, value in module.state_dict().items()}


def gradients(module):
    return {
        name: value.grad.numpy()
        for name, value in module.named_parameters()
        if value.grad is not None
    }


def tensor(array, grad=False):
    return torch.tensor(np.asarray(array), requires_grad=grad)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def policy_of(config):
    """The plan, and the untrained policy that `train` would start from."""
    plan = EPO.create(config, devices=1, memory=2**32)
    return plan, jax.jit(lambda: plan.init(np.zeros(2, np.uint32)).policy)()


def jitter(tree, size=0.3):
    """Our own parameters, each moved at random. Bare shapes count as zeros."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda x: np.float32((x if hasattr(x, "sum") else 0) + size * rng.normal(size=x.shape)),
        tree,
    )


def as_tensors(tree):
    return jax.tree.map(lambda x: tensor(x, grad=True), tree)


def grads_of(tensors):
    return jax.tree.map(lambda x: x.grad, tensors)


def torch_dense(params, x):
    return x @ params["kernel"] + params.get("bias", 0)
