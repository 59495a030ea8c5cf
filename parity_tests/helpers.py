import numpy as np
import torch


def randomize(module):
    """Move every parameter: FiLM's start at zero and norms' at one, which would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) * 0.5 / np.sqrt(parameter.shape[-1])
    return module


def weights(module):
    return {name: value.detach().numpy().copy() for name, value in module.state_dict().items()}


def gradients(module):
    return {name: value.grad.numpy() for name, value in module.named_parameters()}


def tensor(array, grad=False):
    return torch.tensor(np.asarray(array), requires_grad=grad)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
