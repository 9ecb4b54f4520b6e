"""A small network that reads the orientation of text from tiles of a page, in any script."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmc_utils.utils.device import build_on_meta
from fmc_utils.utils.files import PathLike, read_tensors, write_tensors

FORMAT = "fmc-utils text orientation 1"
BUNDLED_WEIGHTS = Path(__file__).with_name("text_orientation.safetensors")
TILE_SIZE = 64
NO_TEXT = 4  # the class after those of the four rotations
# The output channels and the stride of each convolution.
LAYERS = ((16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (96, 2))
MIN_TILE_STD = 0.02  # keeps the standardization from amplifying the noise of a blank tile
# Text must be about 8 to 32 pixels high, so an image is read at each of these pixel counts.
SCALE_PIXEL_COUNTS = (2_400_000, 600_000, 150_000)
MAX_UPSCALING = 2.5
TILES_PER_SCALE = 24


class TextOrientationNetwork(nn.Module):
    """Classifies a gray tile as text under 0 to 3 counter-clockwise 90° rotations, or no text."""

    def __init__(self) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        channel_count = 4  # each 2 × 2 block of pixels
        for width, stride in LAYERS:
            layers += [
                nn.Conv2d(channel_count, width, 3, stride, 1, bias=False),
                nn.BatchNorm2d(width),
                nn.ReLU(inplace=True),
            ]
            channel_count = width
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(channel_count, NO_TEXT + 1)

    def forward(self, tiles: Tensor) -> Tensor:
        """Map tiles [B, 1, 64, 64] in [0, 1] to logits [B, 5]."""
        std, mean = torch.std_mean(tiles, (2, 3), keepdim=True)
        blocks = F.pixel_unshuffle((tiles - mean) / (std + MIN_TILE_STD), 2)
        features = self.features(blocks.contiguous(memory_format=torch.channels_last))
        return self.head(features.mean((2, 3)))

    @torch.no_grad()
    def count_votes(self, image: Tensor) -> Tensor:
        """Count the tiles of an image that hold text in each orientation.

        Args:
            image: Gray [H, W], in [0, 1].

        Returns:
            Fractional counts [4], on the CPU. Entry i is for text that a counter-clockwise rotation
            by i × 90° makes upright.
        """
        tiles = select_tiles(image).to(self.head.weight)
        log_probabilities = []
        for count in range(4):  # averaging the four rotations cancels any bias of the network
            output = self(tiles.rot90(count, (2, 3))).log_softmax(1)
            classes = [(count - correction) % 4 for correction in range(4)]
            log_probabilities.append(output[:, [*classes, NO_TEXT]])
        probabilities = torch.stack(log_probabilities).mean(0).softmax(1)
        return probabilities[:, :NO_TEXT].sum(0).cpu()

    def save(self, path: PathLike, description: str) -> None:
        """Write the weights, with a `description` of their training."""
        write_tensors(path, self.state_dict(), format=FORMAT, about=description)


def load_text_orientation(path: PathLike = BUNDLED_WEIGHTS) -> TextOrientationNetwork:
    """Load the frozen network, on the CPU."""
    weights, _ = read_tensors(path, [FORMAT], "a text orientation network")
    network = build_on_meta(TextOrientationNetwork)
    network.load_state_dict(weights, assign=True)
    return network.eval().requires_grad_(False)


def select_tiles(image: Tensor) -> Tensor:
    """Return the tiles [N, 1, 64, 64] with the most detail, at each scale of a gray image."""
    height, width = image.shape
    selected = []
    for pixel_count in SCALE_PIXEL_COUNTS:
        scale = min((pixel_count / (height * width)) ** 0.5, MAX_UPSCALING)
        size = [max(1, round(side * scale / TILE_SIZE)) * TILE_SIZE for side in (height, width)]
        resized = F.interpolate(image[None, None], size, mode="bilinear", antialias=True)
        tiles = resized[0, 0].unfold(0, TILE_SIZE, TILE_SIZE).unfold(1, TILE_SIZE, TILE_SIZE)
        tiles = tiles.reshape(-1, 1, TILE_SIZE, TILE_SIZE)
        # Glyphs have edges along both axes, unlike rules and bar codes.
        edge_strengths = [tiles.diff(dim=axis).abs().mean((1, 2, 3)) for axis in (2, 3)]
        detail = torch.minimum(*edge_strengths)
        selected.append(tiles[detail.topk(min(TILES_PER_SCALE, len(tiles))).indices])
    return torch.cat(selected)
