"""Object detectors from transformers, such as DETR, with their pre- and postprocessing."""

from typing import TYPE_CHECKING

from torch import Tensor, nn

from fmc_utils.models.hub import Repository
from fmc_utils.models.isolation import isolate_construction
from fmc_utils.models.loading import (
    PROCESSOR_CONFIGS,
    load_transformers_network,
    report_load_errors,
)
from fmc_utils.utils.device import Device, Precision, runtime
from fmc_utils.utils.files import PathLike
from fmc_utils.utils.validation import validate_integer

if TYPE_CHECKING:
    from transformers import BaseImageProcessor, PreTrainedModel

MAX_SIZE = 4096  # pixels


class Detector(nn.Module):
    """A detector with the interface of torchvision's.

    Args:
        network: A transformers model for object detection.
        processor: Its image processor.

    Attributes:
        class_names: The name of each label.
    """

    converts_inputs = True

    def __init__(self, network: PreTrainedModel, processor: BaseImageProcessor) -> None:
        super().__init__()
        self.network = network
        self.processor = processor
        self.class_names: dict[int, str] = network.config.id2label

    def forward(self, images: Tensor) -> list[dict[str, Tensor]]:
        """Detect objects.

        Args:
            images: Shape [B, 3, H, W], in [0, 1].

        Returns:
            For each image, `boxes` [N, 4] as (left, top, right, bottom) in pixels, `labels` [N]
            and `scores` [N]. No score threshold is applied.
        """
        weight = next(self.network.parameters())
        inputs = self.processor(list(images.float()), do_rescale=False, return_tensors="pt")
        output = self.network(**inputs.to(weight.device, weight.dtype))
        output.logits = output.logits.float()
        output.pred_boxes = output.pred_boxes.float()
        sizes = [images.shape[2:]] * len(images)
        return self.processor.post_process_object_detection(output, 0, target_sizes=sizes)


def load_detector(
    name: PathLike = "facebook/detr-resnet-50",
    size: int | None = None,
    precision: Precision | None = None,
    device: Device | None = None,
) -> Detector:
    """Load an object detector with the preprocessing of its own config.

    Args:
        name: A transformers model for object detection: `owner/name` on the hub, or a directory.
        size: The length in pixels that the shorter side is resized to, in place of the config's.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on `device`.
        device: The device to load it on. The default is that of `runtime`.

    Returns:
        The frozen model.

    Raises:
        ModelError: If the model is unknown, or can't be downloaded or read.
    """
    if size is not None:
        validate_integer("size", size, maximum=MAX_SIZE)
    settings = runtime(precision, device)
    with report_load_errors(str(name)), isolate_construction():
        from transformers import AutoImageProcessor, AutoModelForObjectDetection

        repository = Repository.from_name(str(name))
        network = load_transformers_network(AutoModelForObjectDetection, repository)
        directory = repository.fetch_file(*PROCESSOR_CONFIGS).parent
        processor = AutoImageProcessor.from_pretrained(directory)
        if size is not None:
            processor.size.shortest_edge = size
    detector = Detector(network, processor)
    return detector.to(settings.device, settings.dtype).eval().requires_grad_(False)
