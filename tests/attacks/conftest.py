import numpy as np
import pytest
import torch

import fmc_utils as fmc


@pytest.fixture(scope="session")
def make_random_mixture():
    def make_mixture(ranges, seed, component_count=3):
        rng = np.random.default_rng(seed)
        free_coordinate_count = int((ranges.bounds.diff(dim=0) > 0).sum())
        shape = (component_count, free_coordinate_count)
        logits = torch.from_numpy(rng.normal(size=component_count))
        means = torch.from_numpy(rng.uniform(-1, 1, shape))
        log_stds = torch.from_numpy(rng.uniform(-1.5, -0.3, shape))
        return fmc.Mixture(ranges, logits, means, log_stds)

    return make_mixture
