import torch

import fmc_utils as fmc


def test_detector_finds_the_cup_at_the_same_position_in_a_rotated_image():
    detector = fmc.load_detector(size=320, precision="fp32")
    image = fmc.demo_photos()["coffee"].load()  # 400 × 600
    robust = fmc.Canonicalized(detector, fmc.Rotation(4))
    cases = [
        (detector(image[None])[0], [173, 18, 409, 295]),
        (robust(image.rot90(1, (1, 2))), [18, 191, 295, 427]),
    ]
    for detections, expected_box in cases:
        is_cup = [detector.class_names[label] == "cup" for label in detections["labels"].tolist()]
        score, best = (detections["scores"] * torch.tensor(is_cup)).max(0)
        assert score > 0.9
        assert (detections["boxes"][best] - torch.tensor(expected_box)).abs().max() < 20
