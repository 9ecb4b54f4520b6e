import copy
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from torch import nn

import fmc_utils as fmc
from fmc_utils.models.base import ImageModel
from fmc_utils.utils.device import fork_seeded_rng

SHORT_RECIPE = fmc.Recipe(
    budgets=(200, 100), epochs=3, steps=4, renders=8, clean=4, rate=0.02, distill=1
)
READS_PER_EPOCH = SHORT_RECIPE.steps * SHORT_RECIPE.clean


class AzimuthObject:
    """An object whose render is (cos azimuth, sin azimuth, `identifier`)."""

    def __init__(self, name, identifier):
        self.name = name
        self.identifier = identifier
        self.rendered_batches = []

    def render(self, views):
        self.rendered_batches.append(views)
        angle = views[:, 1].deg2rad()
        return torch.stack(
            [angle.cos(), angle.sin(), torch.full_like(angle, self.identifier)], 1
        ).float()


def make_classifier():
    """Return a classifier that predicts class 1 for any object viewed from behind."""
    model = nn.Linear(3, 3)
    weights = torch.tensor([[3.0, 0, 0], [-3, 0, 0], [0, 0, -4]])
    model.load_state_dict({"weight": weights, "bias": torch.tensor([1.5, 0, 0])})
    return model


PHOTOS = [(torch.tensor([0.0, 0, -2]), 2), (torch.tensor([0.5, 0.5, -3]), 2)]


class InterruptingPhotos(list):
    """A copy of `PHOTOS` that raises KeyboardInterrupt after `max_reads` reads."""

    def __init__(self, max_reads):
        super().__init__(PHOTOS)
        self.remaining_reads = max_reads

    def __getitem__(self, index):
        self.remaining_reads -= 1
        if self.remaining_reads < 0:
            raise KeyboardInterrupt
        return super().__getitem__(index)


def run_viat(recipe=SHORT_RECIPE, **options):
    return fmc.viat(
        make_classifier(),
        [(AzimuthObject("a", 1), 0), (AzimuthObject("b", 1.2), 0)],
        PHOTOS,
        recipe,
        **options,
    )


@pytest.mark.parametrize("distill", [1, 0])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_viat_improves_accuracy_on_unseen_object_and_keeps_clean_accuracy(distill, optimizer):
    model = make_classifier()
    views = fmc.Ranges().sample(200)
    unseen_object = AzimuthObject("c", 1.1)
    assert (fmc.view_logits(unseen_object, model, views).argmax(1) != 0).float().mean() > 0.3
    recipe = replace(SHORT_RECIPE, steps=20, rate=0.1, distill=distill, optimizer=optimizer)
    model.load_state_dict(run_viat(recipe))
    assert (fmc.view_logits(unseen_object, model, views).argmax(1) == 0).all()
    assert [int(model(image).argmax()) for image, _ in PHOTOS] == [2, 2]


def test_viat_trains_on_misclassified_views_and_warm_starts_attacks():
    search_calls = []

    def search(victim, ranges, budget, rng, start):
        search_calls.append((victim.renderable.name, budget, start is not None))
        return fmc.NES()(victim, ranges, budget, rng, start)

    renderables = [AzimuthObject("a", 1), AzimuthObject("b", 1), AzimuthObject("c", 1)]
    recipe = replace(SHORT_RECIPE, views=search, budgets=(1000, 100), rate=1e-9, steps=10)
    fmc.viat(make_classifier(), list(zip(renderables, [0, 0, 1], strict=True)), PHOTOS, recipe)
    cold_starts = [(name, 1000, False) for name in "abc"]
    warm_starts = [(name, 100, True) for name in "acbc"]  # one object per class, round-robin
    assert search_calls == cold_starts + warm_starts
    training_views = torch.cat(
        [views for views in renderables[0].rendered_batches if len(views) < recipe.renders]
    )
    assert (training_views[:, 1].abs() > 105).float().mean() > 0.8


@pytest.mark.parametrize(("borrow", "tolerance"), [(0, 0), (0.5, 0.12), (1, 0)])
def test_viat_borrows_viewpoints_only_within_a_class(borrow, tolerance):
    def search(victim, ranges, budget, rng, start):
        means = (
            torch.zeros(1, 6).double().index_fill(1, torch.tensor(1), victim.renderable.identifier)
        )
        yield fmc.Mixture(ranges, means[:, 0], means, torch.full_like(means, -6))

    renderables = [AzimuthObject("a", 0.25), AzimuthObject("b", 0.5), AzimuthObject("c", -0.5)]
    recipe = replace(SHORT_RECIPE, views=search, borrow=borrow, epochs=1, steps=60)
    fmc.viat(make_classifier(), list(zip(renderables, [0, 0, 1], strict=True)), PHOTOS, recipe)
    # Normalized azimuths, without the two trial queries.
    azimuths_a, _, azimuths_c = (
        torch.cat(renderable.rendered_batches[2:])[:, 1] / 180 for renderable in renderables
    )
    assert (azimuths_a > 0.2).all()
    assert (azimuths_c < -0.4).all()
    assert float((azimuths_a > 0.4).float().mean()) == pytest.approx(borrow, abs=tolerance)


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
@pytest.mark.parametrize("max_reads", [0, 20, 40])
def test_viat_resumes_interrupted_run_to_identical_weights(tmp_path, optimizer, max_reads):
    recipe = replace(SHORT_RECIPE, optimizer=optimizer)
    path = tmp_path / "new" / "viat.safetensors"
    objects = [(AzimuthObject("a", 1), 0), (AzimuthObject("b", 1.2), 0)]
    with pytest.raises(KeyboardInterrupt):
        fmc.viat(make_classifier(), objects, InterruptingPhotos(max_reads), recipe, path)
    remaining_epochs = recipe.epochs - max_reads // READS_PER_EPOCH
    photos = InterruptingPhotos(remaining_epochs * READS_PER_EPOCH)  # raises if an epoch repeats
    resumed = fmc.viat(make_classifier(), objects, photos, recipe, path)
    torch.testing.assert_close(resumed, run_viat(recipe), rtol=0, atol=0)


def test_viat_rejects_and_preserves_checkpoint_of_another_run(tmp_path):
    path = tmp_path / "viat.safetensors"
    run_viat(checkpoint=path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match="differs in its rate and seed"):
        run_viat(replace(SHORT_RECIPE, rate=0.5), checkpoint=path, seed=1)
    with pytest.raises(ValueError, match="objects and starting weights"):
        fmc.viat(nn.Linear(3, 3), [(AzimuthObject("z", 1), 0)], PHOTOS, SHORT_RECIPE, path)
    assert path.read_bytes() == content
    path.write_text("my notes")
    with pytest.raises(ValueError, match="isn't a checkpoint"):
        run_viat(checkpoint=path)
    assert path.read_text() == "my notes"


def test_viat_resumes_from_checkpoint_format_1(tmp_path, monkeypatch):
    monkeypatch.setenv("FMC_PRECISION", "fp32")
    path = tmp_path / "viat.safetensors"
    path.write_bytes(Path(__file__).with_name("checkpoint_format_1.safetensors").read_bytes())
    torch.testing.assert_close(run_viat(checkpoint=path), run_viat(), rtol=0, atol=1e-3)


def test_viat_returns_timm_weights_without_modifying_the_model():
    with fork_seeded_rng(0):
        network = timm.create_model("test_resnet")
    model = ImageModel(network, 160, [0.5] * 3, [0.5] * 3, 0.9, "fp32").train()
    initial_weights = copy.deepcopy(model.network.state_dict())
    recipe = replace(SHORT_RECIPE, budgets=(4, 4), epochs=1, steps=1, renders=2, clean=2)
    weights = fmc.viat(model, [fmc.demo_objects()["mug"]], [fmc.demo_photos()["cat"]], recipe)
    timm.create_model("test_resnet").load_state_dict(weights)
    torch.testing.assert_close(model.network.state_dict(), initial_weights)
    changed_names = {
        name for name in initial_weights if not torch.equal(initial_weights[name], weights[name])
    }
    assert "conv1.0.weight" in changed_names
    assert not any("running" in name for name in changed_names)


def test_viat_and_recipe_reject_invalid_arguments():
    renderable = AzimuthObject("a", 1)
    with pytest.raises(ValueError, match=r"label must be .* got 7"):
        fmc.viat(make_classifier(), [(renderable, 7)], PHOTOS)
    with pytest.raises(ValueError, match="photos must not be empty"):
        fmc.viat(make_classifier(), [(renderable, 0)], [])
    with pytest.raises(ValueError, match="must have a label"):
        fmc.viat(
            make_classifier(),
            [(renderable, 0)],
            [(PHOTOS[0][0], None)],
            replace(SHORT_RECIPE, distill=0),
        )
    for invalid_options in (
        {"epochs": 0},
        {"borrow": 2},
        {"optimizer": "lion"},
        {"budgets": (1, 0.5)},
    ):
        with pytest.raises(ValueError, match=next(iter(invalid_options))):
            fmc.Recipe(**invalid_options)


class ConstantObject:
    def render(self, views):
        return torch.tensor([-1.0, 0.3, 0.5]).expand(len(views), 3)


@pytest.mark.parametrize(("render_count", "clean_count"), [(16, 512), (3, 2)])
def test_viat_without_distillation_takes_one_mean_over_all_images(
    monkeypatch, render_count, clean_count
):
    monkeypatch.setenv("FMC_PRECISION", "fp32")
    clean_image = torch.tensor([0.5, 0.5, -0.2])
    recipe = fmc.Recipe(
        fmc.Ranges(), epochs=1, steps=1, renders=render_count, clean=clean_count,
        optimizer="sgd", rate=1, distill=0,
    )  # fmt: skip
    weights = fmc.viat(make_classifier(), [(ConstantObject(), 0)], [(clean_image, 2)], recipe)

    model = make_classifier()
    renders = ConstantObject().render(range(render_count))
    inputs = torch.cat([renders, clean_image.expand(clean_count, 3)])
    labels = torch.tensor([0] * render_count + [2] * clean_count)
    F.cross_entropy(model(inputs), labels).backward()
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(parameter - weights[name], parameter.grad)


@pytest.mark.parametrize("distill", [1, 0])
@pytest.mark.parametrize("activation", [nn.Softmax(1), nn.LogSoftmax(1)], ids=repr)
def test_viat_trains_a_model_with_a_final_activation_like_its_logits(
    monkeypatch, activation, distill
):
    monkeypatch.setenv("FMC_PRECISION", "fp32")
    recipe = replace(SHORT_RECIPE, epochs=1, optimizer="sgd", distill=distill)
    views = fmc.Ranges().sample(50)
    objects = [
        (AzimuthObject("a", 1), 0),
        (fmc.Pool(views, AzimuthObject("b", 1).render(views)), 0),
    ]
    expected = fmc.viat(nn.Sequential(make_classifier()), objects, PHOTOS, recipe)
    actual = fmc.viat(nn.Sequential(make_classifier(), activation), objects, PHOTOS, recipe)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_viat_rescales_the_momentum_of_a_checkpoint_with_separate_means(tmp_path):
    recipe = replace(SHORT_RECIPE, optimizer="sgd", distill=0)
    path = tmp_path / "viat.safetensors"
    objects = [(AzimuthObject("a", 1), 0), (AzimuthObject("b", 1.2), 0)]
    with pytest.raises(KeyboardInterrupt):
        fmc.viat(make_classifier(), objects, InterruptingPhotos(READS_PER_EPOCH), recipe, path)
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    del metadata["loss_version"]
    tensors = safetensors.torch.load(path.read_bytes())
    for name in tensors:
        if name.endswith("momentum_buffer"):
            tensors[name] = tensors[name] * 1.5
    path.write_bytes(safetensors.torch.save(tensors, metadata))
    with pytest.warns(UserWarning, match="1.5 times too large"):
        resumed = run_viat(recipe, checkpoint=path)
    torch.testing.assert_close(resumed, run_viat(recipe), atol=1e-3, rtol=0)


class TupleOutput(nn.Sequential):
    def forward(self, images):
        return super().forward(images), None


def make_image_classifier(model_class=nn.Sequential):
    with fork_seeded_rng(0):
        return model_class(nn.Conv2d(3, 3, 4), nn.Flatten())


@pytest.fixture
def train_on_images(make_random_tensor):
    """Return a function that runs `viat` on random images, after `transform`."""
    images = make_random_tensor(8, 3, 4, 4)

    def train(model, transform=lambda images: images, **options):
        inputs = transform(images)
        pool = fmc.Pool(fmc.Ranges().sample(4), inputs[:4])
        photos = [(image, 1) for image in inputs[4:]]
        recipe = replace(SHORT_RECIPE, budgets=(4, 4), epochs=2, steps=2)
        return fmc.viat(model, [(pool, 0)], photos, recipe, **options)

    return train


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_viat_adapts_a_model_and_returns_its_own_keys(train_on_images, dtype):
    model = make_image_classifier(TupleOutput).to(dtype)
    actual = train_on_images(model, mean=0.5, std=0.25)
    reference = make_image_classifier().to(dtype).float()
    expected = train_on_images(reference, lambda images: (images - 0.5) / 0.25)
    assert actual.keys() == model.state_dict().keys()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_viat_rejects_checkpoint_with_another_normalization(train_on_images, tmp_path):
    path = tmp_path / "viat.safetensors"
    train_on_images(make_image_classifier(), checkpoint=path)
    with pytest.raises(ValueError, match="differs in its normalization"):
        train_on_images(make_image_classifier(), checkpoint=path, mean=0.5, std=0.25)


class NetworkEnergy(fmc.Energy):
    def __init__(self, network):
        super().__init__(lambda images: network(images)[:, 0])
        self.network = network


@pytest.mark.parametrize("is_shared", [False, True])
def test_viat_does_not_train_the_energy_of_a_canonicalized_model(train_on_images, is_shared):
    network = make_image_classifier().requires_grad_(False)
    energy = NetworkEnergy(network if is_shared else make_image_classifier())
    model = fmc.Canonicalized(network, fmc.Rotation(2), energy, gate=False)
    weights = train_on_images(model)
    assert weights.keys() == {"model.0.weight", "model.0.bias"}
    assert not weights["model.0.weight"].equal(network[0].weight)
    torch.testing.assert_close(energy.network.state_dict(), make_image_classifier().state_dict())
    model.load_state_dict(weights)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_viat_with_workers_matches_viat_without(monkeypatch):
    monkeypatch.setenv("FMC_BATCH_SIZE", "3")
    torch.testing.assert_close(run_viat(workers=1), run_viat(), rtol=0, atol=0)


def test_viat_renders_each_object_once_per_step():
    renderable = AzimuthObject("a", 1)
    recipe = replace(SHORT_RECIPE, views=fmc.Ranges(), epochs=1, renders=5)
    fmc.viat(make_classifier(), [(renderable, 0)], PHOTOS, recipe)
    assert [len(views) for views in renderable.rendered_batches[2:]] == [5] * recipe.steps


def test_viat_rejects_a_non_finite_loss():
    photos = [(torch.full((3,), torch.nan), 0)]
    with pytest.raises(ValueError, match="loss must be finite"):
        fmc.viat(make_classifier(), [(AzimuthObject("a", 1), 0)], photos, SHORT_RECIPE)
