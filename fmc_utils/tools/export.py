"""Export the upright probe, with its preprocessing, as one ONNX file."""

import importlib.util
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmc_utils.canonicalization.families.rotation import Rotation
from fmc_utils.canonicalization.probes.loading import load_probe
from fmc_utils.canonicalization.probes.upright import (
    INPUT_SIZE,
    UprightProbe,
    compute_rotation_logits,
    get_view_angles,
)
from fmc_utils.canonicalization.probes.view_features import is_point_symmetric, stack_rotations
from fmc_utils.utils.files import PathLike, write_atomically

ANGLE_COUNTS = (4, 8)
OPSET_VERSION = 20


class OrientationNetwork(nn.Module):
    """An upright probe as one static graph, from pixels to the probability of each correction.

    Args:
        probe: The probe, in fp32 on the CPU.
        angle_count: 4 or 8. The network evaluates as many views.
    """

    projection: Tensor

    def __init__(self, probe: UprightProbe, angle_count: int) -> None:
        super().__init__()
        self.backbone = probe.backbone
        self.view_angles = get_view_angles(angle_count)
        head = probe.heads[angle_count]
        self.weight = nn.Buffer(head[:, :-1].float())
        self.bias = nn.Buffer(head[:, -1].float())
        # ONNX has no complex numbers, but the logits are linear in the Fourier coefficients.
        basis = torch.eye(angle_count * len(head)).unflatten(1, (angle_count, -1))
        corrections = Rotation(angle_count).grid
        self.projection = nn.Buffer(
            compute_rotation_logits(basis, torch.tensor(self.view_angles), -corrections)
        )

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 RGB images [B, H, W, 3] to probabilities [B, angle_count]."""
        height, width = images.shape[1:3]
        side = torch.sym_min(height, width)
        rows = torch.arange((height - side) // 2, height - (height - side) // 2)
        columns = torch.arange((width - side) // 2, width - (width - side) // 2)
        squares = images.index_select(1, rows).index_select(2, columns).permute(0, 3, 1, 2) / 255
        crops = F.interpolate(squares, INPUT_SIZE, mode="bicubic", antialias=True).clamp(0, 1)
        features = self.backbone.forward_crops(stack_rotations(crops, self.view_angles))
        coefficients = F.linear(features, self.weight, self.bias)
        logits = coefficients.reshape(-1, len(self.projection)) @ self.projection
        return logits.masked_fill(is_point_symmetric(crops)[:, None], 0).softmax(1)


def export_onnx(path: Path, angle_count: int = 4, probe: PathLike = "upright") -> None:
    """Write an ONNX file whose input is `images` and whose output is `probabilities`.

    Args:
        path: The file to write.
        angle_count: 4 or 8. Output i is the probability that a counter-clockwise rotation by
            360° × i / `angle_count` makes the image upright.
        probe: "upright" for the bundled probe, or the file of a refitted one.

    Raises:
        RuntimeError: If the `onnx` extra is not installed.
        ValueError: If `angle_count` is invalid, or `probe` is not an upright probe.
    """
    if angle_count not in ANGLE_COUNTS:
        raise ValueError(f"rotation must be 4 or 8, got {angle_count!r}")
    if importlib.util.find_spec("onnxscript") is None:
        raise RuntimeError('fmc export needs the onnx extra: pip install ".[onnx]" in a clone.')
    loaded_probe = load_probe(probe, precision="fp32", device="cpu")
    if not isinstance(loaded_probe, UprightProbe):
        raise ValueError(f"probe must be of kind 'upright', got {loaded_probe!r}")
    program = torch.onnx.export(
        OrientationNetwork(loaded_probe, angle_count).eval(),
        (torch.zeros(2, 300, 400, 3, dtype=torch.uint8),),
        input_names=["images"],
        output_names=["probabilities"],
        dynamic_shapes={"images": {0: "batch", 1: "height", 2: "width"}},
        opset_version=OPSET_VERSION,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with local file paths
    with write_atomically(path) as temporary_path:
        program.save(temporary_path, external_data=False)
