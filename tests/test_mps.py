"""Run every path on a simulated device with the restrictions of Apple's MPS backend.

A build without MPS refuses to create tensors on "mps", so the simulation uses the device type
"lazy". It rejects float64 and complex128, operands on different devices, and conversion to NumPy.
"""

import importlib
from functools import cache

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import fmc_utils as fmc
from fmc_utils.canonicalization.probes import loading
from fmc_utils.canonicalization.probes.quarter import QuarterProbe
from fmc_utils.models.base import ImageModel

DEVICE = torch.device("lazy", 0)
UNSUPPORTED_DTYPES = torch.float64, torch.complex128
aten = torch.ops.aten
INDEXING_OPERATORS = aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_


class DeviceTensor(torch.Tensor):
    """Reports `DEVICE`, and holds its values in a CPU tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype in UNSUPPORTED_DTYPES:
            raise TypeError(f"MPS doesn't support {values.dtype}")
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(),
            dtype=values.dtype, device=DEVICE,
        )  # fmt: skip
        tensor.cpu_values = values
        return tensor

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})


def dispatch_operator(operator, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    has_device_input = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
    target = kwargs.get("device")
    is_device_output = has_device_input if target is None else target.type == DEVICE.type
    if not has_device_input and not is_device_output:
        return operator(*args, **kwargs)
    if has_device_input and operator is not aten.copy_.default:
        if operator.overloadpacket in INDEXING_OPERATORS:  # indices may be on the CPU
            tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if any(tensor.is_cpu and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{operator} got tensors on both MPS and the CPU")
    cpu_args, cpu_kwargs = tree_map_only(DeviceTensor, lambda x: x.cpu_values, (args, kwargs))
    if target is not None:
        cpu_kwargs["device"] = torch.device("cpu")
    output = operator(*cpu_args, **cpu_kwargs)
    if operator is aten.copy_.default:
        return args[0]
    if not is_device_output:
        return output
    wrapped = tree_map_only(torch.Tensor, DeviceTensor, output)
    return return_and_correct_aliasing(operator, args, kwargs, wrapped)


class SimulatedDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch_operator(operator, args, kwargs or {})


class DeviceConstructors(TorchFunctionMode):
    """Routes the calls that build a tensor from Python data, which bypass dispatch modes."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.tensor and kwargs.get("device") == DEVICE:
            return function(*args, **kwargs | {"device": "cpu"}).to(DEVICE)
        if function is torch.Tensor.new_tensor and isinstance(args[0], DeviceTensor):
            return torch.tensor(args[1], dtype=args[0].dtype).to(DEVICE)
        return function(*args, **kwargs)


@pytest.fixture(autouse=True)
def simulate_mps(monkeypatch):
    monkeypatch.setenv("FMC_DEVICE", str(DEVICE))
    monkeypatch.setenv("FMC_PRECISION", "fp32")
    monkeypatch.setattr(
        loading, "_load_bundled_probe", cache(loading._load_bundled_probe.__wrapped__)
    )
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, *args: autocast("cpu", *args))
    adam = importlib.import_module("torch.optim.adam")  # its fused kernel exists on MPS
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda parameter: None)
    with SimulatedDevice(), DeviceConstructors():
        yield


@pytest.fixture
def model(make_random_tensor):
    network = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3))
    network[2].load_state_dict({"weight": make_random_tensor(3, 12) - 0.5, "bias": torch.zeros(3)})
    return ImageModel(network, 16, [0.5] * 3, [0.5] * 3)


@pytest.fixture(scope="module")
def mesh():
    return fmc.demo_objects()["vase"].load()


@pytest.fixture
def pool(make_random_tensor):
    return fmc.Pool(fmc.Ranges().sample(4), make_random_tensor(4, 3, 16, 16).to(DEVICE))


@pytest.fixture(params=["cpu", DEVICE], ids=["cpu input", "device input"])
def image(request, demo_images):
    return demo_images[4, :, ::4, ::4].to(request.param)


def test_simulation_rejects_what_mps_lacks():
    tensor = torch.ones(2).to(DEVICE)
    for convert in tensor.double, tensor.cdouble, lambda: torch.ones(2).double().to(DEVICE):
        with pytest.raises(TypeError, match="MPS doesn't support"):
            convert()
    with pytest.raises(RuntimeError, match="both MPS and the CPU"):
        tensor + torch.ones(2)
    with pytest.raises((TypeError, RuntimeError)):
        tensor.numpy()


def test_view_logits_matches_the_model(mesh, model):
    views = fmc.Ranges().sample(2)
    expected = model(mesh.render(views))
    torch.testing.assert_close(fmc.view_logits(mesh, model, views), expected)


def test_view_logits_moves_float64_renders_to_a_plain_module():
    views = fmc.Ranges().sample(2)
    assert fmc.view_logits(fmc.Pool(views, views), nn.Linear(6, 2).to(DEVICE), views).is_cpu


def test_renders_follow_the_device_of_their_views(mesh, pool, tmp_path):
    fmc.write_posed(mesh, tmp_path, train=8, test=1, size=24)
    field = fmc.fit_field(tmp_path, steps=2)
    views = fmc.Ranges().sample(1).float().to(DEVICE)
    for renderable in mesh, pool, fmc.OracleViews(mesh):
        assert renderable.render(views).device == DEVICE
    assert field.render(views, size=8).device == DEVICE


@pytest.mark.parametrize("search", [fmc.Surrogate(2), fmc.NES()], ids=["Surrogate", "NES"])
def test_gmvfool_runs_on_device(pool, model, search):
    attack = fmc.gmvfool(pool, model, 0, 6, search=search)
    assert attack.density(attack.sample(2).float().to(DEVICE)).isfinite().all()


def test_audit_runs_on_device(pool, model, tmp_path):
    fmc.audit(pool, model, "a", ["a", "b", "c"], budget=2, step=180).save(folder=tmp_path)


@pytest.mark.parametrize(("optimizer", "distill"), [("adamw", 1), ("sgd", 0)])
def test_viat_trains_and_resumes_on_device(
    mesh, pool, model, make_random_tensor, tmp_path, optimizer, distill
):
    recipe = fmc.Recipe(
        budgets=(2, 2), epochs=2, steps=1, renders=2, clean=2, optimizer=optimizer, distill=distill
    )
    clean = [(make_random_tensor(3, 16, 16).double(), 1)]
    tail = fmc.Tail(model, "2")
    tail_clean = [(tail.features(clean[0][0]), 1)]
    fmc.viat(tail, [(pool.map(tail.features), 0)], tail_clean, recipe)
    for _ in range(2):  # the second call loads the checkpoint
        weights = fmc.viat(model, [(mesh, 0)], clean, recipe, tmp_path / "viat.safetensors")
        assert not torch.equal(weights["2.weight"], model.network[2].weight.cpu())


@pytest.mark.parametrize(
    "family",
    [
        fmc.Rotation(8),
        fmc.Rotation(72),
        fmc.Rotation(),
        fmc.ColorCast(),
        fmc.Contrast(),
        fmc.Family(lambda image, shift: image.roll(shift, 1), range(56)),
    ],
    ids=["C8", "C72", "any angle", "color", "contrast", "custom"],
)
def test_canonicalize_with_a_model_as_energy(image, model, family):
    search = fmc.Bayesian(steps=1) if family.target in ("color", "contrast") else None
    result = fmc.canonicalize(image, family, lambda images: model(images)[:, 0], search)
    assert result.image.device == image.device


def test_canonicalized_with_the_default_probes(image, model):
    families = [fmc.ColorCast(), fmc.Contrast(), fmc.Rotation(8)]
    corrupted = fmc.turn(fmc.gamma(fmc.tint(image, (0.6, -0.4)), 0.5), 45, "mirrored corners")
    assert fmc.Canonicalized(model, families)(corrupted).device == image.device


def test_quarter_probe_preserves_input_device(image, model):
    probe = QuarterProbe(model, torch.eye(3, 4), "")
    assert fmc.canonicalize(image, fmc.Rotation(4), probe).image.device == image.device


def test_novel_views_preserves_input_device(mesh, model):
    oracle = fmc.OracleViews(object=mesh)
    image = oracle.render(fmc.Ranges().sample(1)[0].float().to(DEVICE))
    family = fmc.NovelViews(oracle, [0, 90], [0])
    result = fmc.canonicalize(image, family, lambda images: model(images)[:, 0])
    assert result.image.device == DEVICE


def test_rank_frames_runs_on_device(image, model):
    frames = [image, image.flip(1)]
    assert fmc.compute_consensus_energy(model(frames)).device == image.device
    assert len(fmc.rank_frames(frames, energy=lambda images: model(images)[:, 0]).names) == 2


def test_clip_energy_and_ranking(demo_images):
    image = demo_images[4].to(DEVICE)
    clip = fmc.load_clip()
    fmc.canonicalize(image, fmc.Rotation(2), fmc.ClassEnergy(clip, ["cat", "temple"]))
    assert fmc.rank_frames([image], ["cat", "temple"], clip).best == 0


@pytest.mark.parametrize("tune_trunk", [False, True])
def test_prlc_fits_and_classifies_on_device(image, model, tune_trunk):
    prlc = fmc.Prlc(model, 1000, size=8)
    prlc.fit([fmc.demo_photos()[name] for name in ("cat", "coffee")], 1, tune_trunk)
    assert fmc.Canonicalized(prlc, fmc.Rotation(8), prlc.aligner)(image).shape == (1000,)
