"""The base class of pretrained networks that own their preprocessing."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fmc_utils.images.io import Images, as_batch, as_image_batches
from fmc_utils.models.preprocessing import Preprocessing, Resize
from fmc_utils.utils.batching import map_batches, map_shapes
from fmc_utils.utils.device import Device, Precision, runtime

IMAGENET_MEAN_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


class ImageModel(nn.Module):
    """A frozen network with its own resizing and normalization.

    Args:
        network: Maps normalized batches to a tensor, or to an object with `logits`.
        size: The side of the network's input, which shows the image's central square; or a
            `Resize` for any other geometry.
        mean: Per channel, for pixels in [0, 1].
        std: Per channel, for pixels in [0, 1].
        crop_fraction: If `size` is a number, the square's side as a fraction of the shorter side.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on this device.
        device: The device to run on. The default is that of `runtime`.

    Attributes:
        network: The wrapped network.
        resize: The geometric step of the preprocessing.
        size: The longer side of the network's input, in pixels.
    """

    converts_inputs = True
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: nn.Module,
        size: int | Resize,
        mean: Sequence[float],
        std: Sequence[float],
        crop_fraction: float = 1.0,
        precision: Precision | None = None,
        device: Device | None = None,
    ) -> None:
        super().__init__()
        settings = runtime(precision, device)
        self.resize = (
            size if isinstance(size, Resize) else Resize(size, size, "crop", crop_fraction)
        )
        self.size = max(self.resize.height, self.resize.width)
        self.network = network.to(settings.dtype)
        for name, values in (("mean", mean), ("std", std)):
            buffer = torch.tensor(values, dtype=torch.float32).view(3, 1, 1)
            self.register_buffer(name, buffer, persistent=False)
        self.to(settings.device).eval().requires_grad_(False)

    def forward(self, images: Images) -> Tensor:
        """Resize and normalize images, and run the network.

        Args:
            images: One image, a batch or a list, in [0, 1] and of any size.

        Returns:
            Float32 outputs of shape [B, D], or [D] for one image, on the images' device.
        """
        return self.map_crops(self.forward_crops, images)

    def map_crops(self, function: Callable[[Tensor], Tensor], images: Images) -> Tensor:
        """Resize images for this model, and call a function on batches of them.

        Args:
            function: Maps resized images in [0, 1], of shape [N, 3, H, W], to N rows.
            images: One image, a batch or a list, in [0, 1] and of any size.

        Returns:
            The rows in the order of `images`, without the batch dimension for one image.
        """
        batch, is_single = as_batch(images)
        crops = (map_shapes(self._resize_image, part) for part in as_image_batches(batch))
        outputs = map_batches(function, crops)
        return outputs[0] if is_single else outputs

    def forward_crops(self, crops: Tensor) -> Tensor:
        """Normalize a batch and run the network, without validation or resizing.

        Args:
            crops: Images in [0, 1] of shape [B, 3, H, W], at the network's input size.

        Returns:
            Float32 outputs of shape [B, D], on the device of `crops`.
        """
        output = self.network(self.normalize_crops(crops))
        return getattr(output, "logits", output).float().to(crops.device)

    def normalize_crops(self, crops: Tensor) -> Tensor:
        """Normalize a batch by the model's mean and standard deviation.

        Args:
            crops: Images in [0, 1] of shape [B, 3, H, W].

        Returns:
            The network's input: the same shape, in its precision and on its device.
        """
        weight = next(self.network.parameters())
        pixels = (crops.to(weight.device, self.mean.dtype) - self.mean) / self.std
        return pixels.to(weight.dtype, memory_format=torch.channels_last)

    def _resize_image(self, image: Tensor) -> Tensor:
        return self.resize(image)


def wrap_network(
    network: nn.Module,
    preprocessing: Preprocessing,
    precision: Precision | None,
    device: Device | None = None,
) -> ImageModel:
    """Return `network` as a frozen `ImageModel` that applies `preprocessing`."""
    return ImageModel(
        network,
        preprocessing.resize,
        preprocessing.mean,
        preprocessing.std,
        precision=precision,
        device=device,
    )
