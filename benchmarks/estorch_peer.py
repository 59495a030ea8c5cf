"""estorch in one process."""

import sys
import types
from unittest import mock

import numpy as np


def load_estorch() -> types.ModuleType:
    """It needs MPI only for more processes, and a name that numpy has dropped."""
    world = types.SimpleNamespace(
        Get_rank=lambda: 0, Get_size=lambda: 1, bcast=lambda *_, **__: None
    )
    sys.modules["mpi4py"] = mock.Mock(MPI=mock.Mock(COMM_WORLD=world))
    np.int = int
    from estorch import estorch

    return estorch
