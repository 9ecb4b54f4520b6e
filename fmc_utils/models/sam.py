"""The Segment Anything Model (SAM), with its preprocessing."""

from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fmc_utils.images.inverse_rotation import (
    enclose_points,
    get_box_corners,
    get_rotated_size,
    unrotate_maps,
    unrotate_points,
)
from fmc_utils.images.io import ImageLike, as_image
from fmc_utils.models.hub import Repository
from fmc_utils.models.isolation import isolate_construction
from fmc_utils.models.loading import (
    find_processor_directory,
    load_transformers_network,
    report_load_errors,
)
from fmc_utils.models.preprocessing import interpolate, parse_interpolation, parse_normalization
from fmc_utils.utils.device import Device, Precision, runtime
from fmc_utils.utils.files import PathLike

if TYPE_CHECKING:
    from transformers import SamImageProcessor, SamModel

type EmbeddedImage = tuple[Tensor, torch.Size]  # the embedding, and the image's (height, width)

# Their preprocessing is `SamImageProcessor`'s default, so cached weights need no further file.
ORIGINAL_MODELS = ("facebook/sam-vit-base", "facebook/sam-vit-large", "facebook/sam-vit-huge")


class Sam(nn.Module):
    """Segment Anything with its own resizing and padding. Prompts are in the image's pixels.

    Args:
        network: transformers' model.
        precision: Of the image encoder: "fp32", "fp16" or "bf16". The default is the fastest.
        processor: The preprocessing config. The default is SAM's original, at the network's size.
        device: The device to load the model on. The default is that of `runtime`.

    Raises:
        ValueError: If the processor's `longest_edge` exceeds the network's input size.
    """

    def __init__(
        self,
        network: SamModel,
        precision: Precision | None = None,
        processor: SamImageProcessor | None = None,
        *,
        device: Device | None = None,
    ) -> None:
        from transformers import SamImageProcessor

        super().__init__()
        settings = runtime(precision, device)
        self.size = network.config.vision_config.image_size
        if processor is None:
            processor = SamImageProcessor(size={"longest_edge": self.size})
        self.longest_edge = processor.size.longest_edge
        if self.longest_edge > self.size:
            raise ValueError(
                f"The processor's longest_edge must be at most the network's image_size "
                f"({self.size}), got {self.longest_edge}."
            )
        self.interpolation = parse_interpolation(processor)
        self.normalization = parse_normalization(processor)
        self.network = network.to(settings.device).eval().requires_grad_(False)
        network.vision_encoder.to(settings.dtype)  # the decoder stays in fp32, for its coordinates

    def embed(self, image: ImageLike) -> EmbeddedImage:
        """Run the image encoder. This expensive step is needed once for each image.

        Args:
            image: One image in [0, 1], of any size.

        Returns:
            The float32 embedding, of shape [1, C, h, w], and the image's (height, width). Pass
            this pair to `masks` or `predict_mean_iou`.
        """
        image = as_image(image)
        weight = next(self.network.vision_encoder.parameters())
        height, width = self._get_resized_shape(image.shape[1:])
        pixels = interpolate(image[None], height, width, self.interpolation)
        mean, std = pixels.new_tensor(self.normalization)[..., None, None]
        pixels = F.pad((pixels - mean) / std, (0, self.size - width, 0, self.size - height))
        embedding = self.network.get_image_embeddings(pixels.to(weight)).float()
        return embedding, image.shape[1:]

    def predict_mean_iou(self, embedded: EmbeddedImage, points: int) -> Tensor:
        """Average the predicted IoU of the best mask over a grid of point prompts.

        Args:
            embedded: The result of `embed`.
            points: The number of points along each side of the image.

        Returns:
            A scalar on the model's device.
        """
        embedding, image_shape = embedded
        cell_centers = (torch.arange(points) + 0.5) / points
        height, width = self._get_resized_shape(image_shape)
        grid = torch.cartesian_prod(cell_centers * width, cell_centers * height).to(embedding)
        ious = []
        for batch in grid.split(runtime(device=embedding.device).batch_size):
            output = self.network(image_embeddings=embedding, input_points=batch[None, :, None])
            ious.append(output.iou_scores[0])
        return torch.cat(ious).amax(1).mean()

    def masks(
        self, embedded: EmbeddedImage, boxes: Tensor | ArrayLike, turned: float = 0
    ) -> tuple[Tensor, Tensor]:
        """Predict a mask for each box prompt.

        Args:
            embedded: The result of `embed`.
            boxes: Shape [N, 4], as (left, top, right, bottom) in pixels of the original image.
            turned: The rotation that was applied to the original image before `embed`, in degrees
                counter-clockwise. For a canonicalized image, pass `result.params`.

        Returns:
            Boolean masks of shape [N, H, W] in the original image's frame, and their predicted
            IoUs of shape [N], both on the CPU.

        Raises:
            ValueError: If `boxes` is empty or has another shape, or `turned` is not a multiple of
                90°, since other rotations don't keep boxes axis-aligned.
        """
        embedding, image_shape = embedded
        boxes = torch.as_tensor(boxes, dtype=torch.float32)
        if boxes.ndim != 2 or boxes.shape[1] != 4 or not len(boxes):
            raise ValueError(f"boxes must have shape [N, 4] with N > 0, got {list(boxes.shape)}")
        if turned % 90:
            raise ValueError(f"turned must be a multiple of 90°, got {turned}°")
        embedded_size = (image_shape[0], image_shape[1])
        boxes = enclose_points(unrotate_points(get_box_corners(boxes), -turned, embedded_size))
        height, width = self._get_resized_shape(image_shape)
        scale = embedding.new_tensor([width / image_shape[1], height / image_shape[0]] * 2)
        boxes = boxes.to(embedding) * scale

        masks = []
        ious = []
        for batch in boxes.split(runtime(device=embedding.device).batch_size):
            output = self.network(
                image_embeddings=embedding, input_boxes=batch[None], multimask_output=False
            )
            padded_logits = F.interpolate(output.pred_masks[0], self.size, mode="bilinear")
            logits = F.interpolate(
                padded_logits[..., :height, :width], image_shape, mode="bilinear"
            )
            masks.append(logits[:, 0].cpu() > 0)
            ious.append(output.iou_scores[0, :, 0].cpu())
        original_size = get_rotated_size(embedded_size, -turned)
        return unrotate_maps(torch.cat(masks), turned, original_size), torch.cat(ious)

    def _get_resized_shape(self, shape: torch.Size) -> list[int]:
        return [max(1, int(side * self.longest_edge / max(shape) + 0.5)) for side in shape]


def load_sam(
    name: PathLike = "facebook/sam-vit-base",
    precision: Precision | None = None,
    *,
    device: Device | None = None,
) -> Sam:
    """Load Segment Anything with the preprocessing of its own config.

    Args:
        name: A transformers `SamModel`: `owner/name` on the hub, or a directory.
        precision: Of the image encoder: "fp32", "fp16" or "bf16". The default is the fastest.
        device: The device to load the model on. The default is that of `runtime`.

    Returns:
        The frozen model, for `SamEnergy` or for masks.

    Raises:
        ModelError: If the model is unknown, or can't be downloaded or read.
    """
    with report_load_errors(str(name)), isolate_construction():
        from transformers import SamImageProcessor, SamModel

        repository = Repository.from_name(str(name))
        network = load_transformers_network(SamModel, repository)
        is_original = name in ORIGINAL_MODELS and not repository.is_local
        directory = None if is_original else find_processor_directory(repository)
        processor = SamImageProcessor.from_pretrained(directory) if directory else None
    return Sam(network, precision, processor, device=device)
