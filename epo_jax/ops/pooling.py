"""Reductions over devices. With `axis_name=None` there is one device and they do nothing."""

from typing import TypeVar

import jax

Tree = TypeVar("Tree")


def pooled_mean(tree: Tree, axis_name: str | None) -> Tree:
    return tree if axis_name is None else jax.lax.pmean(tree, axis_name)


def pooled_sum(tree: Tree, axis_name: str | None) -> Tree:
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def pooled_max(tree: Tree, axis_name: str | None) -> Tree:
    return tree if axis_name is None else jax.lax.pmax(tree, axis_name)
