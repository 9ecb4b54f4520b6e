"""Black-box access to a classifier's outputs on the renders of one object."""

import math
import operator
from collections.abc import Callable
from itertools import chain
from typing import Protocol

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fmc_utils.attacks.logits import LogitTransform, infer_logit_transform, keep_logits
from fmc_utils.models.adapter import ChannelValues, ClassifierAdapter
from fmc_utils.models.evaluation_mode import use_evaluation_mode
from fmc_utils.rendering.camera import COORDINATES, BaseRenderer, as_viewpoints, get_views_device
from fmc_utils.utils.device import move_to_device, runtime, supports_float64

# Maps a batch of renders to scores [N, classes], in any form that `extract_class_scores` accepts.
type Classifier = Callable[[Tensor], object]

MAX_BUDGET = 100_000  # renders in one attack; the paper's has 5,000


class Renderable(Protocol):
    """An object that can be rendered, such as a mesh, a `Field` or a `Pool`."""

    def render(self, views: Tensor, /) -> Tensor:
        """Map viewpoints [N, 6] to N classifier inputs, usually images [N, 3, H, W] in [0, 1]."""
        ...


def view_logits(
    object: Renderable,
    model: Classifier,
    views: ArrayLike,
    *,
    mean: ChannelValues | None = None,
    std: ChannelValues | None = None,
) -> Tensor:
    """Render and classify any number of viewpoints, in batches and without gradients.

    Args:
        object: A mesh, a field, or any other object with `render(views)`.
        model: A classifier of the renders, which may return its scores in a `ModelOutput`, dict,
            tuple or list. A module gets the renders in its own dtype, and in grayscale if it starts
            with a one-channel convolution. It runs in evaluation mode, and its previous mode is
            restored afterwards.
        views: Viewpoints [N, 6] or [6]: tilt, azimuth and polar angle in degrees, distance, x, y.
        mean: The per-channel mean that the model's inputs are normalized with, if they are.
        std: The corresponding standard deviation.

    Returns:
        The model's unconverted outputs, float32 [N, classes], on the CPU. N is 1 for one viewpoint.

    Raises:
        TypeError: If the model's output has no class scores.
        ValueError: If `views` or the outputs have another shape, or are NaN or infinite, or if
            `mean` or `std` is invalid.
    """
    classifier = ClassifierAdapter(model, mean, std)
    viewpoints, _ = as_viewpoints(views)
    device = _get_model_device(model) or get_views_device(views)
    outputs = []
    with torch.no_grad(), use_evaluation_mode(model):
        for batch in viewpoints.split(runtime().batch_size):
            images = render_to_device(object, batch, device)
            logits = classifier(images).cpu()
            if logits.ndim != 2 or len(logits) != len(batch) or logits.shape[1] < 2:
                raise ValueError(
                    f"model must return two or more logits per image, [{len(batch)}, classes], "
                    f"got shape {list(logits.shape)}"
                )
            if not logits.amax(1).isfinite().all():
                raise ValueError("model must return finite logits, got NaN or infinite values")
            outputs.append(logits)
    return torch.cat(outputs)


def _get_model_device(model: Classifier) -> torch.device | None:
    tensors = chain(model.parameters(), model.buffers()) if isinstance(model, nn.Module) else ()
    return next((tensor.device for tensor in tensors), None)


def render_to_device(renderable: Renderable, viewpoints: Tensor, device: torch.device) -> Tensor:
    """Render viewpoints [N, 6], and return the renders on `device` with the fewest transfers."""
    if isinstance(renderable, BaseRenderer) and device.type != "cpu":
        return renderable.render(viewpoints, device=device)
    if supports_float64(device):  # renders are returned on the device of their viewpoints
        return renderable.render(viewpoints.to(device))
    return move_to_device(renderable.render(viewpoints), device)


class Victim:
    """A victim model and an object, with a record of every query.

    Args:
        renderable: The object to render.
        model: The classifier under attack.
        label: The index of the object's class.

    Attributes:
        views: The viewpoints queried so far, [N, 6].
        margins: The logit of `label` minus the largest other logit at each of them, [N]. A negative
            margin is a misclassification.
        to_logits: Maps the model's outputs to logits. None until a query has inferred it.

    Raises:
        ValueError: If `label` is not a non-negative integer.
    """

    def __init__(self, renderable: Renderable, model: Classifier, label: int) -> None:
        # Integer tensors define __index__ too.
        if not hasattr(label, "__index__") or operator.index(label) < 0:
            raise ValueError(f"label must be a non-negative class index, got {label!r}")
        self.renderable = renderable
        self.model = model
        self.label = int(label)
        self.views = torch.empty(0, len(COORDINATES), dtype=torch.float64)
        self.margins = torch.empty(0, dtype=torch.float64)
        self.to_logits: LogitTransform | None = None

    def query_loss(self, views: Tensor) -> Tensor:
        """Render and classify viewpoints, and record them with their margins.

        Args:
            views: Viewpoints [N, 6], with angles in degrees.

        Returns:
            The cross-entropy of `label` at each viewpoint, float64 [N], on the CPU.

        Raises:
            ValueError: If the outputs are invalid, or have no finite logit for `label`.
        """
        outputs = view_logits(self.renderable, self.model, views)
        if self.to_logits is not keep_logits:  # one batch of logits rules out the other kinds
            self.to_logits = infer_logit_transform(self.model, outputs)
        logits = self.to_logits(outputs).double()
        class_count = logits.shape[1]
        if self.label >= class_count:
            raise ValueError(
                f"label must be a class of model, from 0 to {class_count - 1}, got {self.label}"
            )
        label_logits = logits[:, self.label]
        if not label_logits.isfinite().all():
            raise ValueError(f"model must return a finite logit for label {self.label}, got −inf")
        max_other_logits = logits.index_fill(1, torch.tensor(self.label), -math.inf).amax(1)
        self.views = torch.cat([self.views, views.cpu()])
        self.margins = torch.cat([self.margins, label_logits - max_other_logits])
        return -logits.log_softmax(1)[:, self.label]
