import numpy as np
import pytest
import torch

import fmc_utils as fmc

COLOR = fmc.ColorCast()
CONTRAST = fmc.Contrast()


def make_distance_energy(original):
    return lambda images: (images - original).square().mean((1, 2, 3)).sqrt()


@pytest.mark.parametrize(
    ("family", "shift", "search", "evaluations"),
    [
        (COLOR, (0.5, -1.0), fmc.Exhaustive(), 25),
        (COLOR, (0.37, -0.62), fmc.Bayesian(), 35),
        (CONTRAST, -0.75, fmc.Exhaustive(), 17),
        (CONTRAST, 0.8, fmc.Bayesian(), 12),
    ],
)
def test_search_recovers_a_known_shift(demo_images, family, shift, search, evaluations):
    result = fmc.canonicalize(
        family(demo_images[1], shift), family, make_distance_energy(demo_images[1]), search
    )
    assert np.linalg.norm(np.add(result.params, shift)) < 0.15
    assert result.evaluations == len(result.tried) == evaluations


def test_bayesian_depends_on_its_seed_but_not_on_the_batch(demo_images, capsys):
    def get_tried_params(images, seed):
        search = fmc.Bayesian(grid=2, random=1, steps=3, seed=seed)
        return fmc.canonicalize(images, fmc.ColorCast(0.5), make_distance_energy(0.5), search).tried

    batch_params = get_tried_params(demo_images[:2], 0)
    assert torch.equal(batch_params[1], get_tried_params(demo_images[1], 0))
    assert not torch.equal(batch_params[1], get_tried_params(demo_images[1], 1))
    assert batch_params.abs().max() <= 0.5
    assert batch_params.shape == (2, 4 + 1 + 1 + 3, 2)  # grid, random, identity, steps
    assert capsys.readouterr() == ("", "")


def test_bayesian_keeps_the_identity_if_the_energy_is_constant(demo_images):
    result = fmc.canonicalize(demo_images[0], CONTRAST, lambda x: torch.zeros(len(x)), gate=False)
    assert result.params == 0


def test_bayesian_rejects_a_discrete_family(demo_images, vertical_gradient_energy):
    for family in fmc.Rotation(8), fmc.Family(lambda x, flip: x, [0, 1]):
        with pytest.raises(ValueError, match="continuous"):
            fmc.canonicalize(demo_images[0], family, vertical_gradient_energy, fmc.Bayesian())


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        (fmc.Exhaustive(), "Exhaustive()"),
        (fmc.Propose(), "Propose()"),
        (fmc.CoarseToFine(), "CoarseToFine(step=15)"),
        (fmc.Orbit(), "Orbit(budget=15, coarse=12)"),
        (fmc.Bayesian(steps=2), "Bayesian(grid=3, random=None, steps=2, length=0.3, seed=0)"),
    ],
)
def test_search_repr_shows_its_arguments(search, expected):
    assert repr(search) == expected
