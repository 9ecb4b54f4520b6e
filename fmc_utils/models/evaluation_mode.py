"""Hold a user's model in evaluation mode, and restore its mode afterwards."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from fmc_utils.models.adapter import Model

_EVALUATION_LOCK = threading.Lock()
_evaluation_counts: Counter[nn.Module] = Counter()  # calls that hold a module in evaluation mode


@contextmanager
def use_evaluation_mode(model: Model) -> Iterator[None]:
    """Disable training mode, in which test inputs would update the model's batch statistics.

    If several threads share the model, the last one to exit restores its mode.
    """
    modules = model.modules() if isinstance(model, nn.Module) else ()
    with _EVALUATION_LOCK:
        training_modules = [
            module for module in modules if module.training or module in _evaluation_counts
        ]
        _evaluation_counts.update(training_modules)
        for module in training_modules:
            module.training = False
    try:
        yield
    finally:
        with _EVALUATION_LOCK:
            _evaluation_counts.subtract(training_modules)
            for module in training_modules:
                if not _evaluation_counts[module]:
                    del _evaluation_counts[module]
                    module.training = True
