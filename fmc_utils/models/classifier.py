"""Image classifiers and feature extractors from timm and transformers."""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from fmc_utils.models.base import ImageModel, wrap_network
from fmc_utils.models.hub import Repository
from fmc_utils.models.isolation import isolate_construction
from fmc_utils.models.loading import (
    PROCESSOR_CONFIGS,
    create_timm_network,
    load_transformers_network,
    report_load_errors,
)
from fmc_utils.models.preprocessing import (
    Preprocessing,
    Resize,
    parse_image_processor,
    parse_timm_config,
)
from fmc_utils.utils.device import Device, Precision
from fmc_utils.utils.validation import validate_integer

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

TIMM_PREFIXES = ("timm/", "hf-hub:", "hf_hub:", "local-dir:")
MAX_INPUT_SIZE = 4096  # pixels per side
EXAMPLE_INPUT_SHAPE = (1, 3, 224, 224)  # processed once, to find the output size


class ProcessorModel(ImageModel):
    """A transformers network whose image processor has steps that `Preprocessing` lacks.

    The processor itself runs on float tensors, so gradients pass through it. `map_crops` therefore
    passes images at their original size, and `normalize_crops` resizes them.

    Args:
        network: Maps the processor's `pixel_values` to an object with `logits`.
        processor: The network's image processor.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on `device`.
        device: The device to load the model on. The default is that of `runtime`.
    """

    def __init__(
        self,
        network: nn.Module,
        processor: BaseImageProcessor,
        precision: Precision | None = None,
        *,
        device: Device | None = None,
    ) -> None:
        self.processor = processor
        height, width = self._call_processor(torch.zeros(EXAMPLE_INPUT_SHAPE)).shape[-2:]
        resize = Resize(height, width, "squash")
        super().__init__(network, resize, (0, 0, 0), (1, 1, 1), precision=precision, device=device)

    def normalize_crops(self, crops: Tensor) -> Tensor:
        """Resize and normalize a batch with the processor.

        Args:
            crops: Images in [0, 1] of shape [B, 3, H, W], at any size.

        Returns:
            The network's input, in its precision and on its device.
        """
        return super().normalize_crops(self._call_processor(crops.float()))

    def _resize_image(self, image: Tensor) -> Tensor:
        return image

    def _call_processor(self, images: Tensor) -> Tensor:
        inputs = self.processor(
            list(images * 255), input_data_format="channels_first", return_tensors="pt"
        )
        return inputs["pixel_values"]


def load_classifier(
    name: str = "resnet50.a1_in1k",
    precision: Precision | None = None,
    *,
    device: Device | None = None,
) -> ImageModel:
    """Load an image classifier with the preprocessing of its own config.

    Args:
        name: A timm name, which may start with `hf-hub:` or `local-dir:`; or `owner/name` or a
            directory's path for a transformers model.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on `device`.
        device: The device to load the model on. The default is that of `runtime`.

    Returns:
        A frozen model from images in [0, 1], of any size, to float32 logits of shape [B, classes].

    Raises:
        ModelError: If the model is unknown, or can't be downloaded or read.
    """
    name = str(name)
    if "/" in name and not name.startswith(TIMM_PREFIXES):
        return _load_transformers_classifier(name, precision, device)
    with report_load_errors(name), isolate_construction():
        network = create_timm_network(name)
        preprocessing = _read_timm_preprocessing(network)
    return wrap_network(network, preprocessing, precision, device=device)


def load_features(
    name: str,
    size: int | None = None,
    precision: Precision | None = None,
    *,
    device: Device | None = None,
) -> ImageModel:
    """Load a timm model without its head.

    Args:
        name: A timm name, which may start with `hf-hub:` or `local-dir:`.
        size: If given, the network gets the whole central square at this many pixels, at most
            4096. The default is the size and crop of the model's own config.
        precision: "fp32", "fp16" or "bf16". The default is the fastest on `device`.
        device: The device to load the model on. The default is that of `runtime`.

    Returns:
        A frozen model from images in [0, 1], of any size, to pooled features of shape [B, D].

    Raises:
        ValueError: If `size` is out of range.
        ModelError: If the model is unknown, or can't be downloaded or read.
    """
    if size is not None:
        validate_integer("size", size, maximum=MAX_INPUT_SIZE)
    with report_load_errors(name), isolate_construction():
        network = create_timm_network(name, num_classes=0)
        preprocessing = _read_timm_preprocessing(network)
        if size is not None:
            resize = Resize(size, size, interpolation=preprocessing.resize.interpolation)
            preprocessing = replace(preprocessing, resize=resize)
            set_input_size = getattr(network, "set_input_size", None)
            if set_input_size is not None:  # resamples a transformer's position embeddings
                set_input_size((size, size))
    return wrap_network(network, preprocessing, precision, device=device)


def _load_transformers_classifier(
    name: str, precision: Precision | None, device: Device | None
) -> ImageModel:
    with report_load_errors(name), isolate_construction():
        from transformers import AutoImageProcessor, AutoModelForImageClassification

        repository = Repository.from_name(name)
        network = load_transformers_network(AutoModelForImageClassification, repository)
        is_timm = network.config.model_type == "timm_wrapper"
        config_names = ["config.json"] if is_timm else PROCESSOR_CONFIGS
        config_path = repository.fetch_file(*config_names)
        processor = AutoImageProcessor.from_pretrained(config_path.parent)
        preprocessing = parse_image_processor(processor)
    if preprocessing is None:
        return ProcessorModel(network, processor, precision, device=device)
    return wrap_network(network, preprocessing, precision, device=device)


def _read_timm_preprocessing(network: nn.Module) -> Preprocessing:
    import timm

    return parse_timm_config(timm.data.resolve_model_data_config(network))
