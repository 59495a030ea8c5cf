import jax
import numpy as np
import pytest
import torch

TOLERANCES = {"outputs": 1e-5, "gradients": 1e-4, "change": 1e-3}


@pytest.fixture(autouse=True)
def seeded_torch():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture
def agree(record_property):
    """Assert ‖ours − theirs‖ / ‖theirs‖ within tolerance, for every array of two trees."""

    def check(part, kind, ours, theirs):
        def error(path, mine, reference):
            if isinstance(reference, torch.Tensor):
                reference = reference.detach().numpy()
            mine, reference = np.asarray(mine, float), np.asarray(reference, float)
            assert mine.shape == reference.shape
            assert np.linalg.norm(reference) > 0, f"{path} is all zero, which proves nothing"
            found = np.linalg.norm(mine - reference) / np.linalg.norm(reference)
            record_property(f"{part}: {kind}", float(found))
            assert found <= TOLERANCES[kind], f"{part} {kind} {jax.tree_util.keystr(path)}"

        assert jax.tree.leaves(ours)
        jax.tree_util.tree_map_with_path(error, ours, theirs)

    return check
