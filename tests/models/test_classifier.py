import pytest
import torch

import fmc_utils as fmc
from fmc_utils.images.geometry import crop_center_square


@pytest.mark.parametrize("name", ["resnet50.a1_in1k", "google/vit-base-patch16-224"])
def test_classifier_ranks_true_label_in_top_three(name):
    model = fmc.load_classifier(name)
    photos = [fmc.demo_photos()[key] for key in ("coffee", "tripod", "uniform")]
    logits = model([photo.load() for photo in photos])
    assert logits.shape == (3, 1000)
    assert logits.dtype == torch.float32
    assert not model.training
    for photo, top_labels in zip(photos, logits.topk(3).indices, strict=True):
        assert photo.label in top_labels


def test_default_classifier_input_is_the_central_square(make_random_tensor):
    model = fmc.load_classifier("resnet18.a1_in1k", precision="fp32")
    image = make_random_tensor(3, 301, 400)
    crop = crop_center_square(image, 224, 0.95)
    assert torch.equal(model(image), model.forward_crops(crop[None])[0])
