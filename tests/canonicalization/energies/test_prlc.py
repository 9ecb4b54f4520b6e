import pytest
import torch
from torch import nn

import fmc_utils as fmc
from fmc_utils.images.geometry import make_disc_mask
from fmc_utils.models.base import ImageModel
from fmc_utils.utils.device import fork_seeded_rng


@pytest.fixture(scope="module")
def gradient_photos(tmp_path_factory):
    """Noisy images that are bright at the top, in two classes that differ in color."""
    directory = tmp_path_factory.mktemp("gradients")
    generator = torch.Generator().manual_seed(0)
    photos = []
    for index in range(48):
        noise = torch.rand(3, 32, 32, generator=generator)
        image = torch.linspace(0.7, 0, 32)[:, None] + 0.3 * noise
        image[index % 2] *= 0.3
        fmc.to_pil(image).save(directory / f"{index}.png")
        photos.append(fmc.Photo(str(index), directory / f"{index}.png", index % 2))
    return photos


def make_untrained_prlc():
    with fork_seeded_rng(0):
        network = nn.Sequential(nn.Conv2d(3, 64, 4, 4), nn.Flatten())
    return fmc.Prlc(ImageModel(network, 8, [0.5] * 3, [0.5] * 3, precision="fp32"), classes=2)


@pytest.mark.parametrize("tune_trunk", [False, True])
def test_prlc_fit_learns_orientation_and_classes(gradient_photos, tune_trunk):
    trained = make_untrained_prlc()
    rng_state = torch.get_rng_state()
    state = trained.fit(gradient_photos[:32], epochs=25, tune_trunk=tune_trunk)
    assert torch.equal(torch.get_rng_state(), rng_state)
    backbone_changed = not torch.equal(
        trained.trunk.network[0].weight, make_untrained_prlc().trunk.network[0].weight
    )
    assert backbone_changed == tune_trunk

    loaded = make_untrained_prlc()
    loaded.load_state_dict(state, strict=tune_trunk)
    rotated_images = [
        fmc.turn(photo.load(), 45 * index) for index, photo in enumerate(gradient_photos[32:])
    ]
    result = fmc.canonicalize(rotated_images, fmc.Rotation(8), loaded.aligner, gate=False)
    assert ((result.params + 45 * torch.arange(16)) % 360 == 0).sum() >= 14
    assert loaded([photo.load() for photo in gradient_photos[32:]]).argmax(1).tolist() == [0, 1] * 8


def test_prlc_augmented_scores_follow_the_unaugmented_rotation_order():
    prlc = make_untrained_prlc()
    ramp = torch.linspace(0, 1, 32)
    prlc._score_images = lambda images, generator: (
        images * make_disc_mask(32) * (ramp[:, None] - 0.5)
    ).mean((1, 2, 3))
    # Bright at the top, so that the 180° rotation scores highest under any augmentation.
    images = (0.6 * ramp.flip(0))[:, None].expand(20, 3, 32, 32)
    scores = prlc._score_augmented_rotations(images, torch.Generator().manual_seed(0))
    assert scores.argmax(1).tolist() == [4] * 20
    assert not scores.argmin(1).any()


def test_prlc_fit_rejects_unlabeled_photos(gradient_photos):
    with pytest.raises(ValueError, match="each with a label"):
        make_untrained_prlc().fit([fmc.Photo(photo.name, photo.path) for photo in gradient_photos])
