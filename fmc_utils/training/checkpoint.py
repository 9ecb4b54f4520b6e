"""The state of a VIAT run, in a file from which only the same run can resume."""

import hashlib
import json
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from fmc_utils.attacks.mixture import Mixture
from fmc_utils.rendering.camera import Ranges
from fmc_utils.utils.files import PathLike, read_tensors, write_tensors

FORMAT = "fmc-utils viat checkpoint 1"
MIXTURE_FIELDS = ("logits", "means", "log_stds")
LOSS_VERSION = "2"  # a file without this key has, at distill=0, one mean for each kind of image
MOMENT_POWERS = {"momentum_buffer": 1, "exp_avg": 1, "exp_avg_sq": 2}  # powers of the gradient


class Checkpoint:
    """The trained weights, optimizer state and attacks of a VIAT run.

    Args:
        path: The checkpoint file. If it exists, it is loaded into `model` and `optimizer`;
            otherwise it is created. If None, nothing is stored.
        model: The model to train, with its initial weights.
        optimizer: The model's optimizer.
        ranges: The viewpoint bounds of the attacks.
        settings: JSON-serializable values that identify the run.

    Attributes:
        completed_epochs: The number of epochs trained so far.
        attacks: The latest attack on each object, by the object's index.

    Raises:
        ValueError: If the file is not a checkpoint, or has other settings or initial weights.
    """

    def __init__(
        self,
        path: PathLike | None,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        ranges: Ranges,
        settings: Mapping[str, object],
    ) -> None:
        self.path = path
        self.model = model
        self.optimizer = optimizer
        self.ranges = ranges
        self.completed_epochs = 0
        self.has_current_loss = True
        self.attacks: dict[int, Mixture] = {}
        if path is None:
            return
        settings = {**settings, "starting weights": _hash_parameters(model)}
        self.settings_json = json.dumps(settings, default=float)  # converts NumPy scalars
        if Path(path).exists():
            self._load(path)
        else:
            self._save(path)  # so that an unwritable path fails before training starts

    def migrate_loss_scale(self, scale: float) -> None:
        """Rescale the optimizer's gradient moments, if the file predates `LOSS_VERSION`.

        AdamW is invariant to the scale of the loss. SGD's completed steps are not, so it warns.

        Args:
            scale: The ratio of the current gradients to those that the file was trained with.
        """
        if self.has_current_loss or not self.completed_epochs:
            return
        for moments in self.optimizer.state.values():
            for name in moments.keys() & MOMENT_POWERS.keys():
                moments[name].mul_(scale ** MOMENT_POWERS[name])
        if isinstance(self.optimizer, torch.optim.SGD):
            warnings.warn(
                f"The first {self.completed_epochs} epochs in {self.path} were trained with SGD "
                f"steps {1 / scale:.3g} times too large. Delete the file to retrain them.",
                stacklevel=3,
            )

    def finish_epoch(self) -> None:
        """Increment `completed_epochs`, and write the file if there is one."""
        self.completed_epochs += 1
        if self.path is not None:
            self._save(self.path)

    def _save(self, path: PathLike) -> None:
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.model.named_parameters():
            if parameter in self.optimizer.state:
                tensors[f"model/0/{name}"] = parameter
        for index, moments in self.optimizer.state_dict()["state"].items():
            for name, moment in moments.items():
                tensors[f"optimizer/{index}/{name}"] = moment
        for index, attack in self.attacks.items():
            for name in MIXTURE_FIELDS:
                tensors[f"attack/{index}/{name}"] = getattr(attack, name)
        write_tensors(
            path,
            tensors,
            format=FORMAT,
            loss_version=LOSS_VERSION,
            settings=self.settings_json,
            epochs=str(self.completed_epochs),
        )

    def _load(self, path: PathLike) -> None:
        tensors, metadata = read_tensors(path, [FORMAT], "a checkpoint of viat")
        stored_settings = {"normalization": None} | json.loads(metadata["settings"])
        settings = json.loads(self.settings_json)
        changed_names = [name for name, value in stored_settings.items() if value != settings[name]]
        if changed_names:
            raise ValueError(
                f"checkpoint must be a new file or come from the same run, got {path}, which "
                f"differs in its {' and '.join(changed_names)}"
            )
        groups: dict[str, dict[int, dict[str, Tensor]]] = {
            "model": {0: {}},
            "optimizer": {},
            "attack": {},
        }
        for key, tensor in tensors.items():
            group, index, name = key.split("/", 2)
            groups.setdefault(group, {}).setdefault(int(index), {})[name] = tensor
        self.model.load_state_dict(groups["model"][0], strict=False)
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": groups["optimizer"]})
        self.attacks = {
            index: Mixture(self.ranges, **fields) for index, fields in groups["attack"].items()
        }
        self.completed_epochs = int(metadata["epochs"])
        self.has_current_loss = metadata.get("loss_version") == LOSS_VERSION


def _hash_parameters(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().numpy().tobytes())
    return digest.hexdigest()
