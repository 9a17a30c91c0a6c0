"""Packed matrices on the device, against the values that their files hold."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from coded import CODINGS, random_coded
from sideloop_kernels import cuda, reference
from sideloop_kernels.cuda import products, tiling, unpacking
from sideloop_kernels.cuda.matrix import DeviceMatrix

FORMS = CODINGS | {name: name for name in ("float16", "bfloat16", "float32")}


def make(form, outputs, inputs, device, experts=1, shuffled=False):
    """A matrix with a bias, and its weights [experts, outputs, inputs]."""
    matrix, rng = DeviceMatrix(experts * outputs, inputs, form, torch.device(device)), np.random.default_rng(0)
    if isinstance(form, str):
        weights = torch.from_numpy(rng.normal(size=(matrix.width, inputs))).to(getattr(torch, form)).float()
        matrix.fill(0, weights.numpy())
    else:
        matrix.fill(0, coded := random_coded(form, matrix.width, matrix.depth))
        weights = torch.from_numpy(coded.floats())[:, :inputs]
    weights = weights.view(experts, outputs, inputs)
    if shuffled:
        matrix.order = np.stack([rng.permutation(inputs) for _ in range(experts)])
        weights = torch.stack([own[:, order.argsort()] for own, order in zip(weights, matrix.order, strict=True)])
    matrix.bias[:] = rng.normal(size=matrix.width) * float(weights.std())
    matrix.finish()
    return matrix, weights


def random(*shape, dtype, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)


def assert_near(actual, expected):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 4e-3 if actual.dtype == torch.float16 else 3e-2
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=tolerance, atol=tolerance * float(expected.std()))


def assert_multiplies(matrix, weights, rows, dtype, device):
    x = random(rows, matrix.inputs + 8, dtype=dtype, device=device)[:, : matrix.inputs]
    room = x.new_full((rows + 1, matrix.width + 32), 7)
    cuda.multiply(room[:rows, 32:], x, matrix)
    assert_near(room[:rows, 32:], reference.linear(x.cpu().float(), weights[0], torch.from_numpy(matrix.bias)))
    assert (room[rows] == 7).all() and (room[:, :32] == 7).all()


@pytest.mark.parametrize("form", FORMS)
def test_every_form_keeps_its_values_exactly(form, device):
    matrix, weights = make(FORMS[form], 32, 768, device)
    tokens = torch.tensor([31, 0, 5, 5], device=device)
    assert torch.equal(matrix.floats(tokens), weights[0, tokens.cpu()])
    # A GPU may fuse the last product with the sum after it, and so round once where NumPy rounds twice.
    torch.testing.assert_close(cuda.look_up(matrix, tokens, 1).cpu(), weights[0, tokens.cpu()], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_multiplies_any_number_of_rows(form, device):
    matrix, weights = make(FORMS[form], 32, 1280, device)
    for rows in products.ROW_COUNTS:
        assert_multiplies(matrix, weights, rows, torch.float16, device)


@pytest.mark.parametrize("form", ["int8", "bfloat16"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_an_odd_number_of_inputs(form, dtype, device):
    if dtype == torch.bfloat16 and (
        device == "cpu" or not tiling.uses_tensor_cores(dtype, tiling.chip_of(torch.device(device)).capability)
    ):
        pytest.skip("the interpreter's dot is wrong in bfloat16, and a T4 has none")
    matrix, weights = make(FORMS[form], 32, 75, device)
    for rows in (3, *products.ROW_COUNTS):
        assert_multiplies(matrix, weights, rows, dtype, device)


def test_activation_order_in_slabs(device, monkeypatch):
    monkeypatch.setattr(products, "_SLAB_BYTES", 64 * 256 * 2)
    slabs = []
    monkeypatch.setattr(products, "unpack", lambda out, *rest: (slabs.append(len(out)), unpacking.unpack(out, *rest)))
    matrix, weights = make(CODINGS["gptq"], 96, 256, device, shuffled=True)
    for rows in (1, 5, 70):
        assert_multiplies(matrix, weights, rows, torch.float16, device)
    assert slabs == [64, 32]


@pytest.mark.parametrize(("form", "shuffled"), [("float16", False), ("MXFP4", False), ("gptq", True)])
@pytest.mark.parametrize(
    ("tokens", "dtype"), [(2, torch.float16), (23, torch.float16), (70, torch.float16), (40, torch.float32)], ids=str
)
def test_each_choice_goes_through_its_own_expert(form, shuffled, tokens, dtype, device):
    matrix, weights = make(FORMS[form], 32, 128, device, experts=5, shuffled=shuffled)
    scores = random(tokens, 5, dtype=torch.float32, device=device) + torch.tensor([9.0, -9, 0, 0, 0], device=device)
    choices = cuda.route(scores, 2, True)  # one expert has every token, and one has none
    experts, biases = choices.experts.cpu(), torch.from_numpy(matrix.bias).view(5, 32)
    for uses in (1, 2):
        x = random(2 * tokens // uses, 128, dtype=dtype, device=device)
        cuda.multiply(output := x.new_full((2 * tokens, 32), torch.nan), x, matrix, choices)
        inputs = x.cpu().float().repeat_interleave(uses, 0)
        assert_near(output, torch.einsum("ri,roi->ro", inputs, weights[experts]) + biases[experts])
    expected = (output.cpu().float().view(tokens, 2, 32) * choices.weights.cpu()[..., None]).sum(1)
    assert_near(cuda.combine(output, choices), expected)


@pytest.mark.parametrize("renormalised", [False, True])
def test_route(renormalised, device):
    scores, scales = random(3, 40, dtype=torch.float32, device=device)[:, :20], torch.arange(1.0, 21, device=device)
    weights, experts = reference.route(scores, 3, renormalised=renormalised)
    choices = cuda.route(scores, 3, renormalised, scales)
    assert torch.equal(choices.experts.view(3, 3), experts)
    torch.testing.assert_close(choices.weights, weights * scales[experts])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
def test_scores_that_are_all_alike_or_not_finite_still_name_real_experts(value, device):
    experts = cuda.route(torch.full((1, 5), value, device=device), 4, True).experts.tolist()
    assert len(set(experts)) == 4 and set(experts) <= set(range(5))
