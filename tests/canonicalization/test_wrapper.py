from collections import OrderedDict, namedtuple

import pytest
import torch
import torchvision
import transformers
from torch import nn

import fmc_utils as fmc

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
Pair = namedtuple("Pair", ["scores", "features"])


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def wrap(vertical_gradient_energy):
    return lambda model, **options: fmc.Canonicalized(
        model, fmc.Rotation(4), vertical_gradient_energy, **options
    )


def make_upright(count, height, width):
    """Return noisy images that are brightest at the top."""
    ramp = torch.linspace(0.8, 0, height)[:, None]
    return ramp + 0.2 * torch.rand(count, 3, height, width)


def make_batch(height=32, width=32):
    """Return upright images, and a [4, 3, height, width] batch in which image i has i rotations."""
    sizes = [(height, width), (width, height)] * 2
    upright = [make_upright(1, *size)[0] for size in sizes]
    return upright, torch.stack([image.rot90(i, (1, 2)) for i, image in enumerate(upright)])


def make_classifier(channel_count=3):
    layers = [nn.Conv2d(channel_count, 4, 3), nn.AdaptiveAvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 5)).eval()


def call_each(model, images):
    return torch.cat([model(image[None]) for image in images])


def rotate_boxes(boxes, size, rotation_count):
    """Rotate xyxy boxes counter-clockwise with torchvision, as an independent reference."""
    boxes = torchvision.tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=size)
    rotated = torchvision.transforms.v2.functional.rotate(boxes, 90 * rotation_count, expand=True)
    return rotated.as_subclass(torch.Tensor)


@pytest.mark.parametrize(
    "pack",
    [
        lambda scores: {"scores": scores, "name": "a"},
        lambda scores: OrderedDict(scores=scores),
        lambda scores: (scores, None),
        lambda scores: [scores, scores, scores, scores],
        lambda scores: Pair(scores, [scores]),
        lambda scores: transformers.modeling_outputs.ImageClassifierOutput(logits=scores),
    ],
)
@pytest.mark.parametrize("width", [32, 48])
def test_canonicalized_keeps_the_output_structure(wrap, pack, width):
    model = make_classifier()
    upright, batch = make_batch(32, width)
    robust = wrap(lambda images: pack(model(images)))
    expected = call_each(model, upright)
    for images, scores in ((batch, expected), (batch[1], expected[1])):
        output = robust(images)
        assert type(output) is type(pack(scores))
        actual_leaves = torch.utils._pytree.tree_leaves(output)
        expected_leaves = torch.utils._pytree.tree_leaves(pack(scores))
        for actual, leaf in zip(actual_leaves, expected_leaves, strict=True):
            assert (
                actual == leaf
                if isinstance(leaf, str | None)
                else torch.allclose(actual, leaf, atol=1e-5)
            )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_canonicalized_keeps_dtype_channels_and_normalization(
    wrap, dtype, channel_count, is_normalized
):
    options = {"mean": MEAN[:channel_count], "std": STD[:channel_count]} if is_normalized else {}
    normalize = torchvision.transforms.Normalize(**options) if is_normalized else nn.Identity()

    def prepare(images):
        return normalize(images[:, :channel_count]).to(dtype)

    model = make_classifier(channel_count).to(dtype)
    upright, batch = make_batch()
    expected = model(prepare(torch.stack(upright)))
    actual = wrap(model, **options)(prepare(batch))
    tolerance = max(1e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
    assert torch.equal(actual[0], expected[0])  # an upright image is not touched


def test_canonicalized_normalizes_pil_images_and_rejects_unnormalized_tensors(wrap):
    model = make_classifier()
    robust = wrap(model, mean=MEAN, std=STD)
    image = fmc.to_pil(make_upright(1, 32, 32)[0])
    normalized = torchvision.transforms.Normalize(MEAN, STD)(
        torchvision.transforms.ToTensor()(image)
    )
    torch.testing.assert_close(robust(image.rotate(90)), model(normalized[None])[0])
    with pytest.raises(ValueError, match="must be normalized with mean and std"):
        robust(255 * make_upright(1, 32, 32))
    with pytest.raises(ValueError, match="given together"):
        wrap(model, mean=MEAN)


def test_canonicalized_passes_keyword_arguments_to_a_fixed_size_model(wrap):
    config = transformers.ViTConfig(
        image_size=(32, 48), hidden_size=8, num_hidden_layers=1, num_attention_heads=1, num_labels=3
    )
    model = transformers.ViTForImageClassification(config).eval()
    upright, batch = make_batch(32, 48)
    labels = torch.tensor([0, 1, 2, 0])
    output = wrap(model)(pixel_values=batch, labels=labels, output_hidden_states=True)
    torch.testing.assert_close(output.logits[2], model(upright[2][None]).logits[0])
    torch.testing.assert_close(output.loss, nn.functional.cross_entropy(output.logits, labels))
    assert len(output.hidden_states[0]) == 4


@pytest.mark.parametrize("width", [32, 48])
@pytest.mark.parametrize("is_channels_last", [False, True])
def test_canonicalized_maps_dense_tensors_back(wrap, width, is_channels_last):
    def model(images):
        maps = nn.functional.avg_pool2d(images, 4).repeat(1, 9, 1, 1)
        return maps.movedim(1, -1) if is_channels_last else maps

    _, batch = make_batch(32, width)
    torch.testing.assert_close(wrap(model)(batch), model(batch))


def test_canonicalized_maps_torchvision_segmentation_back(wrap):
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None).eval()
    upright, batch = make_batch(32, 48)
    actual = wrap(model)(batch)["out"]
    for index, image in enumerate(upright):
        expected = model(image[None])["out"][0].rot90(index, (1, 2))
        torch.testing.assert_close(actual[index], expected)


@torch.no_grad()
def test_canonicalized_maps_torchvision_detections_back(wrap):
    detection = torchvision.models.detection
    backbone = nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    options = {
        "min_size": 32,
        "box_score_thresh": 0,
        "box_detections_per_img": 2,
        "rpn_post_nms_top_n_test": 4,
        "rpn_anchor_generator": detection.rpn.AnchorGenerator(((12,),)),
    }
    upright, batch = make_batch(32, 48)
    for model_class in (detection.MaskRCNN, detection.KeypointRCNN):
        model = model_class(backbone, 2, **options).eval()
        for index, actual in enumerate(wrap(model)(batch)):
            (expected,) = model([upright[index]])
            size = upright[index].shape[1:]
            boxes = rotate_boxes(expected["boxes"], size, index)
            torch.testing.assert_close(actual["boxes"], boxes, atol=1e-2, rtol=0)
            if "masks" in expected:
                masks = expected["masks"].rot90(index, (2, 3))
                torch.testing.assert_close(actual["masks"], masks, atol=1e-3, rtol=0)
            else:
                points = expected["keypoints"][0, :, :2]
                points = rotate_boxes(points.repeat(1, 2), size, index)[:, :2]
                torch.testing.assert_close(actual["keypoints"][0, :, :2], points, atol=1e-2, rtol=0)


@torch.no_grad()
def test_canonicalized_maps_detr_boxes_back(wrap):
    backbone = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, encoder_layers=1, decoder_layers=1, num_queries=4
    )
    model = transformers.DetrForObjectDetection(config).eval()
    upright, batch = make_batch(32, 48)
    output = wrap(model)(batch, pixel_mask=torch.ones(4, 32, 48, dtype=torch.long))

    def to_pixels(boxes, size):
        return torchvision.ops.box_convert(boxes, "cxcywh", "xyxy") * torch.tensor(size[::-1] * 2)

    for index, image in enumerate(upright):
        size = tuple(image.shape[1:])
        expected = rotate_boxes(to_pixels(model(image[None]).pred_boxes[0], size), size, index)
        actual = to_pixels(output.pred_boxes[index], (32, 48))
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)


def test_canonicalized_names_what_it_cannot_map(wrap, vertical_gradient_energy):
    _, batch = make_batch()
    with pytest.raises(ValueError, match=r"layout of shape \[7, 4\] is unknown"):
        wrap(lambda images: torch.zeros(len(images), 7, 4))(batch)
    with pytest.raises(TypeError, match=r"output 'instances'.*type object is unknown"):
        wrap(lambda images: {"instances": object()})(batch)
    with pytest.raises(ValueError, match="'boxes' is in the input's frame"):
        wrap(lambda images, targets: images)(batch, [{"boxes": torch.zeros(1, 4)}] * 4)
    flips = fmc.Family(lambda image, flip: image.flip(-2) if flip else image, [0, 1])
    with pytest.raises(ValueError, match="has no inverse"):
        fmc.Canonicalized(nn.Conv2d(3, 1, 1), flips, vertical_gradient_energy)(batch)


@pytest.mark.parametrize("prefix", ["model.", "model.model."])
def test_canonicalized_loads_flat_and_nested_state_dicts(vertical_gradient_energy, prefix):
    saved = make_classifier().state_dict()
    families = [fmc.Contrast(), fmc.Rotation(4)]
    robust = fmc.Canonicalized(make_classifier(), families, vertical_gradient_energy)
    robust.load_state_dict({prefix + name: value for name, value in saved.items()})
    torch.testing.assert_close(robust.model.state_dict(), saved)


def test_canonicalized_converts_its_own_copy_of_the_default_probe(demo_images):
    robust = fmc.Canonicalized(make_classifier(), fmc.Rotation(4))
    other = fmc.Canonicalized(make_classifier(), fmc.Rotation(4))
    assert "UprightProbe" in str(robust)
    robust.double().train()
    assert {parameter.dtype for parameter in robust.parameters()} == {torch.float64}
    assert torch.float64 not in {parameter.dtype for parameter in other.parameters()}
    assert not robust.energies[0].training
    image = demo_images[4].double()
    torch.testing.assert_close(robust(image.rot90(1, (1, 2))), robust.model(image[None])[0])

    parent = nn.Sequential(other)
    assert all(name.startswith("0.model.") for name in parent.state_dict())
    parent.load_state_dict(nn.Sequential(robust).state_dict())
