import pytest
import torch
from torch import nn

import fmc_utils as fmc
from fmc_utils.utils.device import fork_seeded_rng

VIEWS = fmc.Ranges().sample(4)
ENTRY_POINTS = {
    "view_logits": lambda pool, model, **options: fmc.view_logits(pool, model, VIEWS, **options),
    "gmvfool": lambda pool, model, **options: fmc.gmvfool(pool, model, 0, 4, **options).margins,
    "audit": lambda pool, model, **options: (
        fmc.audit(pool, model, 0, ["vase", "cat"], budget=2, step=180, **options)
        .views["confidence"]
        .tolist()
    ),
}


class GrayscaleDoubleModel(nn.Conv2d):
    def forward(self, images):
        return {"logits": super().forward(images).flatten(1)}


@pytest.fixture
def pool(make_random_tensor):
    return fmc.Pool(VIEWS, make_random_tensor(4, 3, 8, 8))


@pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_entry_point_adapts_inputs_and_outputs(pool, call):
    with fork_seeded_rng(0):
        model = GrayscaleDoubleModel(1, 2, 8).double()

    def classify(images):
        luma = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
        return model((luma.double() - 0.5) / 0.25)["logits"]

    actual = call(pool, model, mean=0.5, std=0.25)
    torch.testing.assert_close(actual, call(pool, classify), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("budget", lambda count: fmc.gmvfool(None, None, 0, budget=count)),
        ("budget", lambda count: fmc.audit(None, None, 0, ["a", "b"], budget=count)),
        ("step", lambda count: fmc.audit(None, None, 0, ["a", "b"], step=count)),
        ("samples", lambda count: fmc.NES(samples=count)),
        ("n", fmc.Ranges().sample),
        ("epochs", lambda count: fmc.Recipe(epochs=count)),
        ("steps", lambda count: fmc.Recipe(steps=count)),
        ("renders", lambda count: fmc.Recipe(renders=count)),
        ("clean", lambda count: fmc.Recipe(clean=count)),
        (r"budgets\[1\]", lambda count: fmc.Recipe(budgets=(1, count))),
        ("steps", lambda count: fmc.fit_field("missing", steps=count)),
        ("train", lambda count: fmc.write_posed(None, "missing", train=count)),
        ("size", lambda count: fmc.write_posed(None, "missing", size=count)),
        ("size", lambda count: fmc.load_features("missing", size=count)),
    ],
)
def test_excessive_count_is_rejected_before_any_work(name, call):
    with pytest.raises(ValueError, match=rf"^{name} must be .* to \d+, got 1000000000"):
        call(10**9)


def test_mixture_rejects_excessive_sample_count(make_random_mixture):
    with pytest.raises(ValueError, match="n must be an integer from 0 to 1000000"):
        make_random_mixture(fmc.Ranges(), 0).sample(10**9)
