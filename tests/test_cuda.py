"""Compare each CUDA code path with the CPU's in fp32. Skipped without a CUDA GPU."""

import pytest
import torch

import fmc_utils as fmc
from fmc_utils.training.clean_images import CleanImages, make_loader
from fmc_utils.utils.device import fork_seeded_rng

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
parametrize_input_device = pytest.mark.parametrize("input_device", ["cpu", "cuda"])
CLASS_NAMES = ["cat", "cup", "temple"]
VIEWS = fmc.Ranges().sample(6)


@pytest.fixture
def run_on_cpu_and_cuda(monkeypatch):
    """Call `function(device)` on the CPU in fp32, then with CUDA's defaults; return both."""

    def run_function(function):
        monkeypatch.setenv("FMC_DEVICE", "cpu")
        monkeypatch.setenv("FMC_PRECISION", "fp32")
        expected = function("cpu")
        monkeypatch.delenv("FMC_DEVICE")
        monkeypatch.delenv("FMC_PRECISION")
        assert fmc.runtime().device.type == "cuda"
        return expected, function("cuda")

    return run_function


def compute_relative_error(expected, actual):
    return float((actual.cpu() - expected).norm() / expected.norm())


MODEL_FACTORIES = {
    "classifier": fmc.load_classifier,
    "upright": fmc.load_probe,
    "quarter": lambda: fmc.load_probe("quarter"),
    "class": lambda: fmc.ClassEnergy(fmc.load_clip(), CLASS_NAMES).logits,
    "diffusion": lambda: fmc.DiffusionEnergy(fmc.load_diffusion(), [50, 300]),
    "sam": lambda: fmc.SamEnergy(fmc.load_sam(), 2),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_model_matches_cpu_and_returns_on_input_device(name, demo_images, run_on_cpu_and_cuda):
    images = demo_images[:2].rot90(1, (2, 3))

    def compute_outputs(device):
        model = MODEL_FACTORIES[name]()
        return [model(images.to(input_device)) for input_device in dict.fromkeys(["cpu", device])]

    (expected,), actual = run_on_cpu_and_cuda(compute_outputs)
    assert [output.device.type for output in actual] == ["cpu", "cuda"]
    assert max(compute_relative_error(expected, output) for output in actual) < 0.02


@parametrize_input_device
@pytest.mark.parametrize("family", [fmc.Rotation(8), fmc.Rotation(), fmc.ColorCast()], ids=repr)
def test_canonicalize_with_defaults_matches_cpu(
    family, input_device, demo_images, run_on_cpu_and_cuda
):
    images = torch.stack([fmc.tint(fmc.turn(image, 90), (0.5, -0.4)) for image in demo_images])
    expected, actual = run_on_cpu_and_cuda(
        lambda device: fmc.canonicalize(
            images.to(device if input_device == "cuda" else "cpu"), family
        )
    )
    assert actual.image.device.type == input_device
    assert expected.params.any()
    assert compute_relative_error(expected.params, actual.params) < 0.01
    assert compute_relative_error(expected.image, actual.image) < 0.02


@parametrize_input_device
@pytest.mark.parametrize("family", [fmc.Rotation(8), fmc.ColorCast(), fmc.Contrast()], ids=repr)
def test_class_energy_score_matches_cpu(family, input_device, demo_images, run_on_cpu_and_cuda):
    def score_candidates(device):
        energy = fmc.ClassEnergy(fmc.load_clip(), CLASS_NAMES) * 2
        images = list(demo_images[:2].to(device if input_device == "cuda" else "cpu"))
        return energy.score(images, family, family.grid)

    expected, actual = run_on_cpu_and_cuda(score_candidates)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3)


def test_canonicalized_input_gradient_matches_cpu(demo_images, run_on_cpu_and_cuda):
    def compute_gradient(device):
        images = fmc.turn(demo_images[0], 90).to(device).requires_grad_()
        model = fmc.Canonicalized(lambda x: x[..., :9, :].mean((2, 3)), fmc.Rotation(8))
        model(images).sum().backward()
        return images.grad

    assert compute_relative_error(*run_on_cpu_and_cuda(compute_gradient)) < 1e-5


@parametrize_input_device
def test_mesh_render_matches_cpu(input_device, run_on_cpu_and_cuda):
    def render_mesh(device):
        views = VIEWS.to(device if input_device == "cuda" else "cpu")
        return fmc.demo_objects()["mug"].load().render(views, mask=True)

    expected, actual = run_on_cpu_and_cuda(render_mesh)
    assert actual.device.type == input_device
    assert compute_relative_error(expected, actual) < 0.005


def test_fit_field_matches_cpu_psnr_and_its_file_loads_on_both_devices(
    tmp_path, run_on_cpu_and_cuda
):
    fmc.write_posed(fmc.demo_objects()["vase"].load(), tmp_path, train=20, test=3, size=64)

    def fit_and_evaluate(device):
        field = fmc.fit_field(tmp_path, steps=120)
        field.save(tmp_path / f"{device}.safetensors")
        return float(field.psnr(fmc.load_posed(tmp_path, "test")).mean())

    expected, actual = run_on_cpu_and_cuda(fit_and_evaluate)
    assert actual > expected - 1
    renders = run_on_cpu_and_cuda(
        lambda _: fmc.load_object(tmp_path / "cuda.safetensors").render(VIEWS, 64)
    )
    assert compute_relative_error(*renders) < 0.005


def test_gmvfool_margins_match_cpu(run_on_cpu_and_cuda):
    def compute_margins(_):
        vase = fmc.demo_objects()["vase"].load()
        model = fmc.load_classifier()
        return fmc.gmvfool(vase, model, 883, budget=20).margins

    assert compute_relative_error(*run_on_cpu_and_cuda(compute_margins)) < 0.05


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.1), ("fp16", 0.3)])
def test_viat_weight_update_matches_cpu(run_on_cpu_and_cuda, monkeypatch, precision, tolerance):
    photos = list(fmc.demo_photos().values())
    recipe = fmc.Recipe(fmc.Ranges(), epochs=2, steps=2, renders=2, clean=2, optimizer="sgd")

    def compute_weight_update(device):
        monkeypatch.setenv("FMC_PRECISION", precision if device == "cuda" else "fp32")
        model = fmc.load_classifier(precision="fp32")
        vase = fmc.demo_objects()["vase"]
        weights = fmc.viat(model, [vase], photos, recipe)
        return weights["layer4.2.conv3.weight"] - model.network.layer4[2].conv3.weight.cpu()

    assert compute_relative_error(*run_on_cpu_and_cuda(compute_weight_update)) < tolerance


def test_fork_seeded_rng_restores_cuda_rng_state():
    rng_state = torch.cuda.get_rng_state()
    with fork_seeded_rng(1):
        torch.rand(3, device="cuda")
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("load", [fmc.load_classifier, fmc.load_clip, fmc.load_diffusion])
def test_loader_uses_the_given_device(load, device):
    parameters = list(load(device=device).parameters())
    assert {parameter.device.type for parameter in parameters} == {device}
    assert fmc.runtime(device=device).dtype in {parameter.dtype for parameter in parameters}


def test_mesh_render_in_one_launch_matches_single_renders():
    mesh = fmc.demo_objects()["mug"].load()
    expected = torch.stack([mesh.render(viewpoint, device="cuda") for viewpoint in VIEWS])
    assert mesh.render(VIEWS, device="cuda").equal(expected)


def test_clean_image_loader_pins_the_same_batches_as_without_workers():
    dataset = CleanImages(list(fmc.demo_photos().values()), needs_labels=False)
    index_batches = [(2, 0), (1, 1), (3,)]
    loader = make_loader(dataset, index_batches, workers=None, seed=0)
    assert loader.num_workers > 0
    for (images, _), indices in zip(loader, index_batches, strict=True):
        assert images.is_pinned()
        torch.testing.assert_close(images, torch.stack([dataset[index][0] for index in indices]))
