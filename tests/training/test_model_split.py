import pytest
import timm
import torch

import fmc_utils as fmc
from fmc_utils.models.base import ImageModel
from fmc_utils.utils.device import fork_seeded_rng

RECIPE = fmc.Recipe(budgets=(200, 100), epochs=2, steps=1, renders=8, clean=4, rate=0.02, distill=1)


def make_small_model(architecture):
    options = {"dynamic_img_size": False} if "vit" in architecture else {}
    with fork_seeded_rng(0):
        return ImageModel(
            timm.create_model(architecture, **options), 160, [0.5] * 3, [0.5] * 3, 0.9, "fp32"
        )


@pytest.mark.parametrize(
    ("architecture", "module_name"),
    [("test_resnet", "layer4"), ("test_resnet", "fc"), ("test_vit", "blocks.5")],
)
def test_tail_matches_the_model_and_limits_viat_to_its_modules(
    architecture, module_name, demo_images
):
    model = make_small_model(architecture)
    tail = fmc.Tail(model, module_name)
    features = tail.features(demo_images)
    torch.testing.assert_close(tail(features), model(demo_images))
    pool = fmc.Pool(fmc.Ranges().sample(5), features)
    weights = fmc.viat(tail, [(pool, 3)], [(features[0], None)], RECIPE)
    initial_weights = model.network.state_dict()
    changed_keys = [
        key for key in initial_weights if not torch.equal(initial_weights[key], weights[key])
    ]
    assert changed_keys[0].startswith(module_name)


def test_tail_rejects_invalid_split_points():
    with pytest.raises(ValueError, match=r"got 'layer9'.*layer4"):
        fmc.Tail(make_small_model("test_resnet"), "layer9")
    with pytest.raises(ValueError, match="skip connection"):
        fmc.Tail(make_small_model("test_resnet"), "layer4.0.conv2")
