import pytest
import torch
import transformers

import fmc_utils as fmc


@pytest.fixture(scope="module")
def sam():
    return fmc.load_sam()


@pytest.fixture(scope="module")
def image():
    return fmc.demo_photos()["coffee"].load()


@pytest.fixture(scope="module")
def embedded(sam, image):
    return sam.embed(image)


@pytest.fixture(scope="module")
def processor():
    return transformers.SamProcessor.from_pretrained("facebook/sam-vit-base")


def test_sam_masks_match_transformers(sam, image, embedded, processor):
    boxes = [[170.0, 15, 412, 305], [75, 70, 482, 390]]  # the cup and the saucer
    inputs = processor(fmc.to_pil(image), input_boxes=[boxes], return_tensors="pt")
    pixels = inputs.pixel_values.to(sam.network.vision_encoder.dtype)
    output = sam.network(
        image_embeddings=sam.network.get_image_embeddings(pixels).float(),
        input_boxes=inputs.input_boxes.float(),
        multimask_output=False,
    )
    sizes = inputs.original_sizes, inputs.reshaped_input_sizes
    expected = processor.post_process_masks(output.pred_masks, *sizes)[0][:, 0]
    masks, predicted_ious = sam.masks(embedded, boxes)
    ious = (masks & expected).sum((1, 2)) / (masks | expected).sum((1, 2))
    assert ious.min() > 0.97
    torch.testing.assert_close(predicted_ious, output.iou_scores[0, :, 0], atol=0.02, rtol=0)


def test_sam_energy_is_negative_mean_of_best_iou(sam, image, embedded, processor, monkeypatch):
    monkeypatch.setattr(sam, "embed", lambda image: embedded)
    points = [[[x, y]] for x in (150, 450) for y in (100, 300)]  # the image is 600 × 400
    inputs = processor(fmc.to_pil(image), input_points=[points], return_tensors="pt")
    output = sam.network(image_embeddings=embedded[0], input_points=inputs.input_points.float())
    expected = -output.iou_scores.amax(-1).mean().item()
    assert fmc.SamEnergy(sam, points=2)(image).item() == pytest.approx(expected, abs=1e-4)


def test_sam_rejects_invalid_prompts(sam, embedded):
    with pytest.raises(ValueError, match=r"shape \[N, 4\]"):
        sam.masks(embedded, [1, 2, 3, 4])
    with pytest.raises(ValueError, match="points must be a positive integer"):
        fmc.SamEnergy(sam, points=0)


@pytest.mark.parametrize("angle", [90, 180, 270, -90])
def test_sam_masks_use_frame_of_original_image(sam, embedded, angle):
    upright_masks, _ = sam.masks(embedded, [[170, 15, 412, 305]])
    box_mask = torch.zeros(400, 600)
    box_mask[15:305, 170:412] = 1
    # The original image is the embedded one, rotated by -angle.
    coordinates = box_mask.rot90(-angle // 90).nonzero().flip(1)
    boxes = torch.cat([coordinates.amin(0), coordinates.amax(0) + 1])[None]
    masks, _ = sam.masks(embedded, boxes, turned=angle)
    assert torch.equal(masks, upright_masks.rot90(-angle // 90, (1, 2)))
    with pytest.raises(ValueError, match="turned must be a multiple of 90°, got 45°"):
        sam.masks(embedded, boxes, turned=45)
