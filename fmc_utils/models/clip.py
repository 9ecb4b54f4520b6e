"""CLIP, and its use as a zero-shot classifier."""

import reprlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fmc_utils.images.io import Images
from fmc_utils.models.base import wrap_network
from fmc_utils.models.isolation import isolate_construction
from fmc_utils.models.loading import (
    create_open_clip_network,
    create_untrained_clip,
    load_clip_tokenizer,
    report_load_errors,
)
from fmc_utils.models.preprocessing import parse_open_clip_config
from fmc_utils.utils.device import Device, Precision, runtime
from fmc_utils.utils.files import PathLike

if TYPE_CHECKING:
    from open_clip import CLIP

DEFAULT_PROMPT_TEMPLATE = "a photo of a {}."
OVSEG_PREFIX = "clip_adapter.clip_model."  # of its CLIP's keys in the checkpoint
TEXT_BATCH_SIZE = 64


class Clip(nn.Module):
    """CLIP's two encoders. Both return unit vectors.

    Args:
        model: An open_clip model. Its image encoder is moved out of it, into `visual`.
        name: The open_clip name of `model`, which selects the tokenizer.
        precision: Of the image encoder: "fp32", "fp16" or "bf16". The default is the fastest.
        device: The device to load the model on. The default is that of `runtime`.

    Attributes:
        size: The side of the central square that the image encoder gets, as `Energy` takes it.
            None if the encoder gets more of the image: it squashes or pads, or isn't square.
    """

    def __init__(
        self,
        model: CLIP,
        name: str,
        precision: Precision | None = None,
        *,
        device: Device | None = None,
    ) -> None:
        super().__init__()
        preprocessing = parse_open_clip_config(model.visual.preprocess_cfg)
        self.size = preprocessing.resize.square_size
        self.visual = wrap_network(model.visual, preprocessing, precision, device=device)
        model.visual = nn.Identity()
        # Prompts are encoded only once, so they use fp32 at any image precision and batch size.
        self.text = model.float().to(runtime(precision, device).device).eval().requires_grad_(False)
        self.name = name

    def encode_image(self, images: Images) -> Tensor:
        """Embed images.

        Args:
            images: One image, a batch or a list, in [0, 1] and of any size.

        Returns:
            Float32 unit vectors of shape [B, D], or [D] for one image, on the images' device.
        """
        return F.normalize(self.visual(images), dim=-1)

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        """Embed texts.

        Equal texts get identical rows, so rounding can't break ties between duplicate class names.

        Args:
            texts: N texts. Each is truncated to the model's context length.

        Returns:
            Float32 unit vectors of shape [N, D], on the model's device.
        """
        tokenizer = load_clip_tokenizer(self.name)
        unique_tokens, row_indices = tokenizer(list(texts)).unique(dim=0, return_inverse=True)
        embeddings = [self._encode_tokens(batch) for batch in unique_tokens.split(TEXT_BATCH_SIZE)]
        return torch.cat(embeddings)[row_indices]

    def _encode_tokens(self, tokens: Tensor) -> Tensor:
        encoder = self.text
        tokens = tokens.to(encoder.logit_scale.device)
        supports_packing = (
            getattr(encoder, "attn_mask", None) is not None  # causal attention
            and encoder.text_pool_type == "argmax"
            and isinstance(encoder.text_projection, Tensor)
        )
        if supports_packing:
            return self._encode_packed_tokens(tokens)
        return encoder.encode_text(tokens, normalize=True).float()

    def _encode_packed_tokens(self, tokens: Tensor) -> Tensor:
        """Encode texts as one sequence, without padding and with their common prefix only once.

        Under causal attention this equals open_clip's `encode_text` up to rounding. It depends on
        open_clip's internals, but is about 20 times faster: ViT-B/32 encodes the 1,000 ImageNet
        prompts in 5 s on one CPU thread, against 98 s with each prompt padded to 77 tokens.

        Args:
            tokens: Padded token IDs of shape [N, context length].

        Returns:
            Unit vectors of shape [N, D].
        """
        encoder = self.text
        positions = torch.arange(tokens.shape[1]).to(tokens)
        end_positions = tokens.argmax(1)  # the end-of-text token has the largest ID
        is_shared = (tokens == tokens[0]).all(0)
        prefix_length = is_shared.cumprod(0).sum().minimum(end_positions.min())
        is_packed = (positions >= prefix_length) & (positions <= end_positions[:, None])
        is_packed[0, :prefix_length] = True
        text_indices, packed_positions = is_packed.nonzero().T

        # A token attends to the prefix and to its own text, up to its own position.
        can_attend = (text_indices == text_indices[:, None]) | (packed_positions < prefix_length)
        can_attend &= packed_positions <= packed_positions[:, None]
        token_embeddings = encoder.token_embedding(tokens[is_packed])
        inputs = token_embeddings + encoder.positional_embedding[packed_positions]
        additive_mask = can_attend.to(inputs).log()
        outputs = encoder.transformer(inputs[None], attn_mask=additive_mask)[0]

        is_end_token = packed_positions == end_positions[text_indices]
        pooled = encoder.ln_final(outputs[is_end_token])
        return F.normalize(pooled @ encoder.text_projection)


def load_clip(
    name: str = "ViT-B-32-quickgelu",
    pretrained: str = "openai",
    precision: Precision | None = None,
    *,
    device: Device | None = None,
) -> Clip:
    """Load an open_clip model. The FMC paper's is `load_clip("ViT-H-14", "laion2b_s32b_b79k")`.

    Args:
        name: An architecture, `hf-hub:owner/name` or `local-dir:path`.
        pretrained: For an architecture, a tag or a checkpoint's path. Otherwise it is ignored.
        precision: Of the image encoder: "fp32", "fp16" or "bf16". The default is the fastest.
        device: The device to load the model on. The default is that of `runtime`.

    Returns:
        The frozen model, with the activation and preprocessing of its own config.

    Raises:
        ModelError: If the model is unknown, or can't be downloaded or read.
    """
    description = name if ":" in name else f"{name} ({pretrained})"
    with report_load_errors(description), isolate_construction():
        model = create_open_clip_network(name, str(pretrained))
        load_clip_tokenizer(name)
    return Clip(model, name, precision, device=device)


def load_ovseg(
    path: PathLike,
    precision: Precision | None = None,
    name: str = "ViT-L-14-quickgelu",
    *,
    device: Device | None = None,
) -> Clip:
    """Load the CLIP inside an OVSeg checkpoint, which the FMC paper uses on segmented objects.

    Args:
        path: The checkpoint.
        precision: Of the image encoder: "fp32", "fp16" or "bf16". The default is the fastest.
        name: The open_clip model that has the checkpoint's architecture and preprocessing.
        device: The device to load the model on. The default is that of `runtime`.

    Returns:
        The frozen model.

    Raises:
        ModelError: If the checkpoint can't be read, or lacks one of the architecture's weights.
    """
    with report_load_errors(str(path)), isolate_construction():
        checkpoint = torch.load(path, "cpu", weights_only=True)
        weights = {
            key.removeprefix(OVSEG_PREFIX): value
            for key, value in checkpoint.get("model", checkpoint).items()
            if key.startswith(OVSEG_PREFIX) and not key.endswith("visual.mask_embedding")
        }
        model = create_untrained_clip(name)
        missing_keys = model.state_dict().keys() - weights.keys()
        if missing_keys:
            raise ValueError(f"the checkpoint has no {OVSEG_PREFIX}{min(missing_keys)}")
        model.load_state_dict(weights)
        load_clip_tokenizer(name)
    return Clip(model, name, precision, device=device)


class ZeroShot(nn.Module):
    """CLIP as a classifier, whose outputs are the cosine similarities to one prompt per class.

    Args:
        clip: The model, from `load_clip` or `load_ovseg`.
        class_names: C names, in the order of the outputs.
        prompt: The prompt template, in which `{}` is replaced by each class name.

    Attributes:
        prompts: The prompts' unit embeddings, of shape [C, D].

    Raises:
        ValueError: If `class_names` is not a non-empty list of non-empty strings, or `prompt` has
            no `{}`.
    """

    prompts: Tensor

    def __init__(
        self, clip: Clip, class_names: Sequence[str], prompt: str = DEFAULT_PROMPT_TEMPLATE
    ) -> None:
        super().__init__()
        names = [] if isinstance(class_names, str) else list(class_names)
        if not names or not all(isinstance(name, str) and name.strip() for name in names):
            raise ValueError(
                "class_names must be a list of one or more non-empty strings, "
                f"got {reprlib.repr(class_names)}"
            )
        if "{}" not in prompt:
            raise ValueError(f"prompt must contain {{}} for the class name, got {prompt!r}")
        self.clip = clip
        texts = [prompt.replace("{}", name) for name in names]
        self.register_buffer("prompts", clip.encode_text(texts))

    def forward(self, images: Images) -> Tensor:
        """Compare images with each class's prompt.

        Args:
            images: One image, a batch or a list, in [0, 1] and of any size.

        Returns:
            Cosine similarities in [−1, 1], not multiplied by CLIP's logit scale, of shape [B, C],
            or [C] for one image.
        """
        embeddings = self.clip.encode_image(images)
        return (embeddings.to(self.prompts) @ self.prompts.T).to(embeddings)
