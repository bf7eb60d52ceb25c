"""`check_model(quantised, x, original=model)`."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization

import crosscheck
from reference import InputError

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.randn(32, 64, generator=torch.Generator().manual_seed(1))


def network(outliers=()):
    """A huge channel, which the next layer ignores, reaches each layer in `outliers`."""
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model = (
        nn.Sequential(*layers, nn.LayerNorm(64), nn.Linear(64, 16, bias=False)).eval().requires_grad_(False)
    )
    for linear in model[:8:2]:
        linear.weight *= 2.4
    for place in outliers:
        model[place - 2].bias[3], model[place].weight[:, 3] = 900, 0
    return model


def dynamic(model):
    return quantization.quantize_dynamic(copy.deepcopy(model), {nn.Linear}, torch.qint8)


def rounded(model, bits):
    """As methods do that only imitate quantising."""
    model = copy.deepcopy(model)
    for weight in (x for x in model.parameters() if x.dim() > 1):
        step = weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
        weight.copy_((weight / step).round() * step)
    return model


def checked(model, original, x=X):
    result = crosscheck.check_model(model, x, original=original, repro=False)
    return result, result._ready.results.runs[0]


def test_ordinary_int8_passes_with_each_modules_error():
    result, run = checked(dynamic(network()), network())
    errors = result.modules.quantising_error.dropna()
    assert (run.verdict, run.findings, run.partly_checked) == ("pass", (), False)
    assert (list(errors.index), bool(errors.between(0.002, 0.04).all())) == (["0", "2", "4", "6", "9"], True)


@pytest.mark.parametrize("outliers", [(2,), (2, 6)])
def test_ruin_names_the_fewest_modules_and_its_fix_works(outliers):
    original = network(outliers)
    before = copy.deepcopy(original.state_dict())
    model = dynamic(original)
    (error,) = checked(model, original)[1].errors
    assert (error.code, {error.site, *error.other_sites}) == ("ruined_by_quantising", set(map(str, outliers)))
    assert all(torch.equal(x, before[name]) for name, x in original.state_dict().items())
    assert checked(model, original)[1].errors  # The model was not changed either.
    exec(error.fix, {"model": model, "original": original})
    assert checked(model, original)[1].findings == ()


def test_too_few_bits_ruin_the_output_and_enough_do_not():
    assert checked(rounded(network(), 2), network())[1].errors[0].code == "ruined_by_quantising"
    assert not checked(rounded(network(), 4), network())[1].errors


def _transposed(model):
    model[4].weight.copy_(model[4].weight.T.clone())


@pytest.mark.parametrize(
    ("mistake", "site"),
    [
        (_transposed, "4"),
        (lambda model: model[2].weight.mul_(1.02), "2"),
        (lambda model: model[2].weight[7].neg_(), "2"),
        (lambda model: setattr(model[6], "bias", None), "6"),
        (lambda model: setattr(model[8], "eps", 1e-4), "8"),
        (lambda model: model.__setitem__(3, nn.LeakyReLU()), "3"),
    ],
)
@pytest.mark.parametrize("convert", [dynamic, copy.deepcopy])
def test_a_wrong_conversion_is_not_blamed_on_quantising(mistake, site, convert):
    mistake(model := network())
    (error,) = checked(convert(model), network())[1].errors
    assert (error.code, error.site) == ("wrong_conversion", site)


def test_a_module_that_was_left_out_is_a_wrong_conversion():
    model = network()
    model[3] = nn.Identity()
    assert checked(dynamic(model), network())[1].errors[0].code == "wrong_conversion"


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.conv, self.norm = quantization.QuantStub(), nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)
        self.relu, self.linear, self.leave = nn.ReLU(), nn.Linear(16 * 36, 10), quantization.DeQuantStub()

    def forward(self, x):
        return self.leave(self.linear(self.relu(self.norm(self.conv(self.enter(x)))).flatten(1)))


@pytest.mark.parametrize(("calibration", "code"), [(1, None), (1000, "ruined_by_quantising")])
def test_static_quantisation_with_fused_modules(calibration, code):
    torch.manual_seed(0)
    original, x = Convolutional().eval(), torch.randn(8, 3, 8, 8)
    original.norm.running_var.fill_(0.3)
    model = quantization.fuse_modules(original, [["conv", "norm", "relu"]])
    model.qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    quantization.prepare(model, inplace=True)(x * calibration)
    run = checked(quantization.convert(model), original, x)[1]
    assert [finding.code for finding in run.findings] == [code] * bool(code)


def test_a_single_quantised_layer_is_a_model_too():
    original = network((2,))[2]
    x = X.clone()
    x[:, 3] = 900
    assert (
        checked(dynamic(nn.Sequential(original))[0], original, x)[1].errors[0].code == "ruined_by_quantising"
    )


def test_without_its_original_a_quantised_model_is_only_partly_checked():
    run = checked(dynamic(network((2,))), None)[1]
    assert (run.partly_checked, "original=" in run.findings[0].message) == (True, True)


@pytest.mark.parametrize(
    ("original", "words"), [("model.pt", "not a str"), (dynamic(network()), "quantised too")]
)
def test_a_wrong_original_is_refused(original, words):
    with pytest.raises(InputError, match=words):
        checked(dynamic(network()), original)
