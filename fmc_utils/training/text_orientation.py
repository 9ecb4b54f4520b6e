"""Train the text orientation network on rendered text, against graphics and photos."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageChops
from torch import Tensor
from tqdm import trange

from fmc_utils.datasets.images import Photo
from fmc_utils.datasets.synthetic_pages import (
    PATCH_SIZE,
    TextSource,
    degrade_page,
    render_graphics,
)
from fmc_utils.images.io import load_preview, to_pil
from fmc_utils.models.text_orientation import NO_TEXT, TILE_SIZE, TextOrientationNetwork
from fmc_utils.utils.device import build_initialized, make_training_autocast, runtime
from fmc_utils.utils.files import read_tensors, write_tensors
from fmc_utils.utils.validation import validate_integer

CHECKPOINT_FORMAT = "fmc-utils text orientation checkpoint 1"
CHECKPOINT_INTERVAL = 500  # steps
MAX_STEPS = 1_000_000
PATCHES_PER_STEP = 3  # so that each patch gives about 40 tiles
MAX_PATCH_COUNT = 100_000  # 2.6 GB
BATCH_SIZE = 128
LEARNING_RATE = 3e-3
WARMUP_STEPS = 200
TEXT_FRACTION = 0.7
GRAPHICS_FRACTION = 0.1  # the rest are photos
INK_MAP_STRIDE = 8
MIN_INK_FRACTION = 0.01  # of a tile; one with less text is not sampled as text


def train_text_orientation(
    source: TextSource, photos: Sequence[Photo], steps: int, checkpoint: Path, seed: int = 0
) -> TextOrientationNetwork:
    """Train the network, on a GPU if there is one.

    Args:
        source: The fonts and words to render.
        photos: Images whose tiles are examples without text.
        steps: The number of batches of 128 tiles.
        checkpoint: A file that the same call resumes from.
        seed: The seed of the data and of the initial weights.

    Returns:
        The trained network, on the CPU.

    Raises:
        ValueError: If `steps` is invalid, or `checkpoint` is from a call with other arguments.
    """
    validate_integer("steps", steps, maximum=MAX_STEPS)
    device = runtime().device
    network = build_initialized(TextOrientationNetwork, torch.Generator().manual_seed(seed))
    network.to(device).to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    settings = f"steps={steps} seed={seed} photos={len(photos)} scripts={sorted(source.words)}"
    first_step = _load_checkpoint(checkpoint, network, optimizer, settings)
    patches, tile_masks, has_text = _make_patches(source, photos, steps, seed)

    progress = trange(first_step, steps, initial=first_step, total=steps, mininterval=10)
    for step in progress:
        warmup = min(1, (step + 1) / WARMUP_STEPS)
        optimizer.param_groups[0]["lr"] = (
            LEARNING_RATE * warmup * (1 + math.cos(math.pi * step / steps)) / 2
        )
        rng = np.random.default_rng([seed, 1, step])
        tiles, labels = _sample_tiles(patches, tile_masks, has_text, rng)
        with make_training_autocast():
            logits = network(tiles.to(device))
        loss = F.cross_entropy(logits.float(), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if (step + 1) % CHECKPOINT_INTERVAL == 0:
            progress.set_postfix(loss=loss.item())
            _save_checkpoint(checkpoint, network, optimizer, settings, step + 1)
    return network.cpu().eval()


def _make_patches(
    source: TextSource, photos: Sequence[Photo], steps: int, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return patches [N, S, S], their eligible tile positions [N, P, P], and text flags."""
    patches = []
    tile_masks = []
    has_text = []
    for index in trange(min(PATCHES_PER_STEP * steps, MAX_PATCH_COUNT), mininterval=10):
        rng = np.random.default_rng([seed, 0, index])
        draw = rng.random()
        if draw < TEXT_FRACTION:
            ink = source.render_text(rng)
            graphics = render_graphics(rng, int(rng.integers(4)))
            patch = degrade_page(ImageChops.multiply(ink, graphics), rng)
        elif draw < TEXT_FRACTION + GRAPHICS_FRACTION:
            ink = None
            patch = degrade_page(render_graphics(rng, int(rng.integers(1, 30))), rng)
        else:
            ink = None
            patch = _crop_photo(photos[int(rng.integers(len(photos)))], rng)
        tile_mask = _find_eligible_tiles(ink)
        if tile_mask.any():
            patches.append(np.asarray(patch))
            tile_masks.append(tile_mask)
            has_text.append(ink is not None)
    return np.stack(patches), np.stack(tile_masks), np.array(has_text)


def _crop_photo(photo: Photo, rng: np.random.Generator) -> Image.Image:
    image = to_pil(load_preview(photo.path, 512)).convert("L")
    side = min(image.size) * rng.uniform(0.25, 1)
    left, top = (rng.uniform(0, extent - side) for extent in image.size)
    return image.resize((PATCH_SIZE, PATCH_SIZE), box=(left, top, left + side, top + side))


def _find_eligible_tiles(ink: Image.Image | None) -> np.ndarray:
    """Return whether the tile at each grid position has text. Without `ink`, all are eligible."""
    cell_count = PATCH_SIZE // INK_MAP_STRIDE
    window = TILE_SIZE // INK_MAP_STRIDE
    if ink is None:
        return np.ones((cell_count - window, cell_count - window), bool)
    coverage = 1 - np.asarray(ink.resize((cell_count, cell_count), Image.Resampling.BOX)) / 255
    windows = np.lib.stride_tricks.sliding_window_view(coverage, (window, window))
    return windows.mean((2, 3))[:-1, :-1] > MIN_INK_FRACTION


def _sample_tiles(
    patches: np.ndarray, tile_masks: np.ndarray, has_text: np.ndarray, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    """Return randomly placed and rotated tiles [B, 1, 64, 64], and their classes [B]."""
    tiles = []
    labels = []
    for index in rng.integers(len(patches), size=BATCH_SIZE):
        cells = np.argwhere(tile_masks[index])
        top, left = cells[rng.integers(len(cells))] * INK_MAP_STRIDE + rng.integers(
            INK_MAP_STRIDE, size=2
        )
        rotation_count = int(rng.integers(4))
        tile = patches[index, top : top + TILE_SIZE, left : left + TILE_SIZE]
        tiles.append(np.rot90(tile, rotation_count))
        labels.append(rotation_count if has_text[index] else NO_TEXT)
    return torch.from_numpy(np.stack(tiles))[:, None] / 255, torch.tensor(labels)


def _save_checkpoint(
    path: Path,
    network: TextOrientationNetwork,
    optimizer: torch.optim.Optimizer,
    settings: str,
    step: int,
) -> None:
    tensors = {f"network/{name}": value for name, value in network.state_dict().items()}
    for index, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{index}/{name}": value for name, value in state.items()}
    write_tensors(path, tensors, format=CHECKPOINT_FORMAT, settings=settings, step=str(step))


def _load_checkpoint(
    path: Path, network: TextOrientationNetwork, optimizer: torch.optim.Optimizer, settings: str
) -> int:
    """Restore the network and the optimizer if `path` exists, and return the next step."""
    if not path.exists():
        return 0
    tensors, metadata = read_tensors(path, [CHECKPOINT_FORMAT], "a training checkpoint")
    if metadata["settings"] != settings:
        raise ValueError(f"{path} is from a training with {metadata['settings']}, not {settings}")
    groups: dict[str, dict[str, Tensor]] = {}
    for key, value in tensors.items():
        group, name = key.split("/", 1)
        groups.setdefault(group, {})[name] = value
    network.load_state_dict(groups.pop("network"))
    state = {int(index): values for index, values in groups.items()}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return int(metadata["step"])
