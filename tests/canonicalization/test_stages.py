import pytest
import torch
from torch import nn

import fmc_utils as fmc
from fmc_utils.canonicalization.probes.loading import get_default_probe
from fmc_utils.canonicalization.stages import resolve_stages

COLOR = fmc.ColorCast()
CONTRAST = fmc.Contrast()
C4 = fmc.Rotation(4)
FLIPS = fmc.Family(lambda image, flip: image.flip(-2) if flip else image, [0, 1])


def get_energies(family, energy):
    return [stage.energy for stage in resolve_stages(family, energy, None, True)]


def test_upright_probe_in_a_list_leaves_color_to_its_default(demo_images):
    image = fmc.tint(demo_images[4], (0.6, -0.4)).rot90(1, (1, 2))
    probe = get_default_probe("upright")
    expected = fmc.canonicalize(image, [COLOR, C4]).image
    assert torch.equal(fmc.canonicalize(image, [COLOR, C4], probe).image, expected)
    assert torch.equal(fmc.Canonicalized(nn.Identity(), [COLOR, C4], probe)(image), expected)


@pytest.mark.parametrize(("kind", "index"), [("color", 0), ("contrast", 1), ("upright", 2)])
def test_energy_with_a_probe_applies_to_that_probes_family_only(
    vertical_gradient_energy, kind, index
):
    probe = get_default_probe(kind)
    for energy in 2 * probe, probe + vertical_gradient_energy, fmc.Energy(probe):
        expected = get_energies([COLOR, CONTRAST, C4], None)
        expected[index] = energy
        assert get_energies([COLOR, CONTRAST, C4], energy) == expected


def test_sum_of_probes_is_split_between_their_families():
    probes = [get_default_probe("color"), get_default_probe("upright")]
    assert get_energies([COLOR, C4], sum(probes)) == probes


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (COLOR, "upright"),
        (CONTRAST, "color"),
        (C4, "contrast"),
        ([COLOR, CONTRAST], "upright"),
        (fmc.NovelViews(print), "upright"),
    ],
)
def test_probe_for_another_family_is_rejected(vertical_gradient_energy, family, kind):
    for energy in get_default_probe(kind), get_default_probe(kind) + vertical_gradient_energy:
        with pytest.raises(ValueError, match="energy has a probe for"):
            fmc.Canonicalized(nn.Identity(), family, energy)


def test_custom_family_accepts_any_probe():
    probe = get_default_probe("upright")
    assert get_energies([COLOR, FLIPS], probe) == [get_default_probe("color"), probe]


def test_lists_give_one_energy_and_search_per_family(demo_images, vertical_gradient_energy):
    result = fmc.canonicalize(
        demo_images[0], [COLOR, C4], [None, vertical_gradient_energy], [fmc.Exhaustive(), None]
    )
    assert [len(tried) for tried in result.tried] == [25, 4]
    assert torch.equal(
        result.energies[0], fmc.canonicalize(demo_images[0], COLOR, None, fmc.Exhaustive()).energies
    )
    with pytest.raises(ValueError, match=r"energy must have one entry per family \(2\), got 1"):
        fmc.canonicalize(demo_images[0], [COLOR, C4], [vertical_gradient_energy])
    with pytest.raises(ValueError, match="search must have one entry per family"):
        fmc.canonicalize(demo_images[0], C4, vertical_gradient_energy, [None, None])
    with pytest.raises(ValueError, match="probe for color"):
        fmc.canonicalize(demo_images[0], [COLOR, C4], [None, get_default_probe("color")])


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        (fmc.EarlyStop(min_upright_probability=0.5), [False, True]),
        (fmc.Propose(), [True, False]),
        (fmc.Bayesian(), [True, False]),
        (fmc.Exhaustive(), [True, True]),
    ],
)
def test_single_search_applies_to_the_families_that_it_supports(search, expected):
    stages = resolve_stages([COLOR, C4], None, search, True)
    assert [stage.search is search for stage in stages] == expected


def test_search_that_supports_no_family_is_rejected(demo_images):
    with pytest.raises(ValueError, match="Orbit needs NovelViews"):
        fmc.canonicalize(demo_images[0], [COLOR, C4], search=fmc.Orbit())


def test_subclass_overrides_the_default_energy_and_search(demo_images, vertical_gradient_energy):
    class CustomRotation(fmc.Rotation):
        def get_default_energy(self):
            return vertical_gradient_energy

        def get_default_search(self, energy, gate):
            return fmc.CoarseToFine(90)

    assert fmc.canonicalize(demo_images[0], CustomRotation()).evaluations == 4 + 90


def test_canonicalized_state_dict_holds_only_the_models_weights():
    wrapper = fmc.Canonicalized(nn.Linear(1, 1), [COLOR, CONTRAST, C4])
    assert list(wrapper.state_dict()) == ["model.weight", "model.bias"]
    weights = {
        "model.model.model.weight": torch.ones(1, 1),
        "model.model.model.bias": torch.ones(1),
    }
    wrapper.load_state_dict(weights)
    assert wrapper.model(torch.ones(1)) == 2
