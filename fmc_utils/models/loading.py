"""Construct the networks of timm, open_clip, transformers and diffusers from local files."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fmc_utils.models.hub import MissingFileError, Repository, list_checkpoint_names
from fmc_utils.models.isolation import hide_transformers_progress

if TYPE_CHECKING:
    from diffusers import ConfigMixin, ModelMixin
    from open_clip import CLIP
    from transformers import PreTrainedModel

TRANSFORMERS_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
DIFFUSERS_WEIGHTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
OPEN_CLIP_WEIGHTS = "open_clip_pytorch_model.bin"
OPEN_CLIP_CONFIG = "open_clip_config.json"
PROCESSOR_CONFIGS = ("preprocessor_config.json", "processor_config.json")


class ModelError(OSError):
    """A model is unknown, or its weights can't be downloaded or read."""


@contextmanager
def report_load_errors(name: str | Path) -> Iterator[None]:
    """Convert any exception into a one-line `ModelError` that names the model."""
    try:
        yield
    except Exception as error:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ModelError(
            f"Can't download or load the model {str(name)!r}, so check its name and your "
            f"connection ({cause})"
        ) from error


def create_timm_network(name: str, num_classes: int | None = None) -> nn.Module:
    """Return `timm.create_model(name, pretrained=True)`, with no request for cached files."""
    import timm

    source, identifier = timm.models.parse_model_name(name.removeprefix("timm/"))
    if source == "local-dir":
        return timm.create_model(name, pretrained=True, num_classes=num_classes)
    if source == "hf-hub":
        repository = Repository.on_hub(*identifier.split("@"))
        config_path = repository.fetch_file("config.json")
        config = json.loads(config_path.read_bytes())
        config = config.get("pretrained_cfg", config)
        name = f"local-dir:{config_path.parent}"
    else:
        name = timm.models.get_deprecated_models().get(identifier, identifier)
        registered = timm.models.get_pretrained_cfg(name)
        if registered is None or not registered.hf_hub_id:  # an unknown name, or weights at a URL
            return timm.create_model(name, pretrained=True, num_classes=num_classes)
        repository = Repository.on_hub(*registered.hf_hub_id.split("@"))
        config = registered.to_dict()
    filenames = list_checkpoint_names(config.get("hf_hub_filename") or "pytorch_model.bin")
    overlay = {
        "source": None,
        "file": str(repository.fetch_file(*filenames)),
        "custom_load": config.get("custom_load") == "hf",
    }
    return timm.create_model(
        name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=num_classes
    )


def create_open_clip_network(name: str, pretrained: str) -> CLIP:
    """Return an open_clip model, with the activation and preprocessing that its weights need.

    Args:
        name: An architecture, `hf-hub:owner/name` or `local-dir:path`.
        pretrained: For an architecture, a tag or a checkpoint's path. Otherwise it is ignored.
    """
    import open_clip

    source, identifier = open_clip.factory.parse_model_name(name)
    options: dict[str, Any] = {}
    if source == "hf-hub":
        repository = Repository.on_hub(identifier)
        name = f"local-dir:{repository.fetch_file(OPEN_CLIP_CONFIG).parent}"
        repository.fetch_file(*list_checkpoint_names(OPEN_CLIP_WEIGHTS))
    elif source is None:
        name = name.replace("/", "-")
        options = _resolve_open_clip_tag(name, pretrained)
    text_config = (open_clip.get_model_config(name) or {}).get("text_cfg", {})
    if text_config.get("hf_model_name"):
        config_path = Repository.from_name(text_config["hf_model_name"]).fetch_file("config.json")
        options["text_cfg"] = text_config | {
            "hf_model_name": str(config_path.parent),
            "hf_model_pretrained": False,
        }
    return open_clip.create_model(name, require_pretrained=True, **options)


def create_untrained_clip(name: str) -> CLIP:
    """Return open_clip's architecture `name` with its preprocessing config and random weights."""
    import open_clip

    config = _read_open_clip_config(name)
    network = open_clip.CLIP(**config["model_cfg"])
    defaults = open_clip.transform.PreprocessCfg()
    settings = open_clip.transform.merge_preprocess_dict(defaults, config.get("preprocess_cfg"))
    open_clip.set_model_preprocess_cfg(network, settings | {"size": network.visual.image_size})
    return network


@cache
def load_clip_tokenizer(name: str) -> Callable[[list[str]], Tensor]:
    """Return the tokenizer of the open_clip model `name`.

    It is not an attribute of the model, because its cache of words would change the model's
    cache key.
    """
    import open_clip

    source, identifier = open_clip.factory.parse_model_name(name)
    if source == "local-dir":
        return open_clip.get_tokenizer(name)
    config = _read_open_clip_config(name)["model_cfg"]
    text_config = config.get("text_cfg") or config.get("multimodal_cfg", {})
    if text_config.get("hf_tokenizer_name"):
        options = text_config.get("tokenizer_kwargs", {}) | {"trust_remote_code": False}
        return open_clip.tokenizer.HFTokenizer(
            str(Repository.from_name(text_config["hf_tokenizer_name"]).fetch_tokenizer()),
            context_length=text_config.get("context_length", 77),
            tokenizer_mode=text_config.get("tokenizer_mode"),
            **options,
        )
    if source is None:
        return open_clip.get_tokenizer(name.replace("/", "-"))
    repository = Repository.on_hub(identifier)
    directory = repository.fetch_file(OPEN_CLIP_CONFIG).parent
    for key in ("tiktoken_bpe_path", "tiktoken_config_path"):
        if text_config.get(key):
            repository.fetch_file(text_config[key])
    return open_clip.get_tokenizer(f"local-dir:{directory}")


def load_transformers_network(
    network_class: type[PreTrainedModel], repository: Repository, subfolder: str = ""
) -> PreTrainedModel:
    """Return a transformers network in fp32.

    Raises:
        ValueError: If the checkpoint lacks a weight, which transformers would leave random.
    """
    config_path = repository.fetch_file(str(PurePosixPath(subfolder, "config.json")))
    repository.fetch_weights(TRANSFORMERS_WEIGHTS, subfolder)
    with hide_transformers_progress():
        network, report = network_class.from_pretrained(
            str(config_path.parent), dtype=torch.float32, output_loading_info=True
        )
    _check_missing_weights(report["missing_keys"], subfolder)
    return network


def load_diffusers_network(
    network_class: type[ModelMixin], repository: Repository, subfolder: str = ""
) -> ModelMixin:
    """Return a diffusers network in fp32.

    Raises:
        ValueError: If the checkpoint lacks a weight, which diffusers would leave uninitialized.
    """
    config_path = repository.fetch_file(str(PurePosixPath(subfolder, "config.json")))
    weights_path = repository.fetch_weights(DIFFUSERS_WEIGHTS, subfolder)
    network, report = network_class.from_pretrained(
        str(config_path.parent),
        use_safetensors=".safetensors" in weights_path.suffixes,
        low_cpu_mem_usage=False,  # True needs accelerate, which patches nn.Module process-wide
        output_loading_info=True,
    )
    _check_missing_weights(report["missing_keys"], subfolder)
    return network


def find_processor_directory(repository: Repository, subfolder: str = "") -> Path | None:
    """Fetch an image processor's config. Return its directory, or None if there is no config."""
    filenames = [str(PurePosixPath(subfolder, name)) for name in PROCESSOR_CONFIGS]
    try:
        return repository.fetch_file(*filenames).parent
    except MissingFileError:
        return None


def _resolve_open_clip_tag(name: str, pretrained: str) -> dict[str, Any]:
    """Return `create_model`'s arguments for a tag: its checkpoint and its settings."""
    import open_clip

    config = open_clip.get_pretrained_cfg(name, pretrained)
    # QuickGELU weights load into the GELU architecture without an error, but are less accurate.
    options = {"pretrained": pretrained, "force_quick_gelu": config.get("quick_gelu", False)}
    if config.get("hf_hub") and "file" not in config:
        repository_name, _, filename = config["hf_hub"].rpartition("/")
        filenames = list_checkpoint_names(filename or OPEN_CLIP_WEIGHTS)
        options["pretrained"] = str(Repository.on_hub(repository_name).fetch_file(*filenames))
        options["force_preprocess_cfg"] = config | {"size": None}  # the architecture sets the size
    elif not config and not Path(pretrained).is_file():
        tags = open_clip.list_pretrained_tags_by_model(name)
        raise ValueError(f"pretrained must be a file or one of {tags}, got {pretrained!r}")
    return options


def _read_open_clip_config(name: str) -> dict[str, Any]:
    """Return the model's `model_cfg`, and its `preprocess_cfg` if it has one."""
    import open_clip

    source, identifier = open_clip.factory.parse_model_name(name)
    if source is None:
        config = open_clip.get_model_config(name.replace("/", "-"))
        if config is None:
            raise ValueError(f"name must be one of open_clip.list_models(), got {name!r}")
        return {"model_cfg": config}
    if source == "hf-hub":
        path = Repository.on_hub(identifier).fetch_file(OPEN_CLIP_CONFIG)
    else:
        path = Path(identifier, OPEN_CLIP_CONFIG)
    model_config = open_clip.get_model_config(f"local-dir:{path.parent}")
    return json.loads(path.read_bytes()) | {"model_cfg": model_config}


def _check_missing_weights(missing_keys: list[str], subfolder: str) -> None:
    if missing_keys:
        owner = f"its {subfolder}" if subfolder else "it"
        raise ValueError(f"{owner} has no weights for {min(missing_keys)}")


def make_configs_deterministic(*components: ConfigMixin | None) -> None:
    """Clear a config list whose order differs between processes, and so changes cache keys."""
    for component in components:
        if component is not None:
            component.register_to_config(_use_default_values=[])
