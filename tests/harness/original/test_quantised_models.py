"""`check_model(quantised, x, original=model)`."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import crosscheck
from harness.original.quantising_cost import output_error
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


class Around(nn.Module):
    def __init__(self, inner, then=lambda y: y):
        super().__init__()
        self.inner, self.then = inner, then

    def forward(self, x):
        return self.then(self.inner(x))


def codes(model, original, x=X):
    return [(finding.severity, finding.code) for finding in checked(model, original, x)[1].findings]


@pytest.mark.parametrize(("value", "severity"), [(0, "warning"), (torch.nan, "error")])
def test_one_lost_row_is_no_plain_pass(value, severity):
    model = dynamic(network())
    model[9].register_forward_hook(lambda _, args, y: y.index_fill(0, torch.tensor([5]), value))
    assert codes(model, network()) == [(severity, "ruined_by_quantising")]


def test_a_ruined_module_that_no_float_output_shows_is_a_warning():
    original = Around(network((2,)), lambda y: (y.argmax(1), 100 + y.mean()))
    assert codes(dynamic(original), original) == [("warning", "ruined_by_quantising")]


def test_int8_with_outliers_in_its_weights_is_not_taken_for_4_bits():
    original = nn.Sequential(network()[0])
    original[0].weight[0, 0] = 25
    assert codes(dynamic(original), original, X.index_fill(1, torch.tensor([0]), 0)) == [
        ("error", "ruined_by_quantising")
    ]


def test_a_wrapped_model_is_paired_and_its_fix_works():
    original, wrong = network((2,)), network()
    wrong[9].weight.mul_(1.05)
    assert codes(Around(dynamic(wrong)), network()) == [("error", "wrong_conversion")]
    model = Around(dynamic(original))
    exec(checked(model, original)[1].errors[0].fix, {"model": model, "original": original})
    assert (codes(model, original), model.inner[2] is original[2]) == ([], False)


def test_weights_under_other_names_are_not_shown_as_compared():
    renamed = nn.Sequential()
    for name, module in dynamic(network()).named_children():
        renamed.add_module(f"layer_{name}", module)
    run = checked(renamed, network())[1]
    assert (run.partly_checked, "0.weight" in run.findings[0].message) == (True, True)


def test_a_traced_float_model_is_not_taken_for_a_quantised_one():
    model = torch.fx.symbolic_trace(Around(network(), lambda y: y * 1.05))
    assert codes(model, Around(network())) == [("error", "wrong_conversion")]


def test_a_mask_in_bytes_is_not_a_quantised_weight():
    (model := network()).register_buffer("mask", torch.ones(4, 4, dtype=torch.uint8).tril())
    assert codes(model, None) == []


def test_the_weights_of_a_quantised_gru_are_compared():
    torch.manual_seed(0)
    original = Around(nn.GRU(64, 16), lambda y: y[1].tanh())
    model = copy.deepcopy(original)
    assert codes(quantization.quantize_dynamic(model), original, X[:2, None]) == []
    model.inner.bias_hh_l0.data.zero_()
    assert codes(quantization.quantize_dynamic(model), original, X[:2, None]) == [
        ("error", "wrong_conversion")
    ]


@pytest.mark.parametrize(
    ("mistake", "site"),
    [
        (lambda model: None, None),
        (lambda model: model.norm.running_var.mul_(1.1), "conv"),
        (lambda model: model.norm.running_mean.add_(0.02), "conv"),
        (lambda model: setattr(model.conv, "padding_mode", "reflect"), "conv"),
    ],
)
def test_modules_that_fx_fused_are_compared(mistake, site):
    torch.manual_seed(0)
    original, x = Convolutional().eval(), torch.randn(8, 3, 6, 6)
    original.conv = nn.Conv2d(3, 16, 3, padding=1).eval()
    original.norm.running_var.fill_(0.3)
    mistake(model := copy.deepcopy(original))
    mapping = quantization.get_default_qconfig_mapping(torch.backends.quantized.engine)
    (model := quantize_fx.prepare_fx(model, mapping, (x,)))(x)
    result, run = checked(quantize_fx.convert_fx(model), original, x)
    assert [(x.code, x.site) for x in run.findings] == [("wrong_conversion", site)] * bool(site)
    assert site or result.modules.quantising_error.max() < 0.1


def test_batch_norms_in_training_mode():
    original = nn.Sequential(*network(), nn.BatchNorm1d(16))
    assert codes(rounded(original, 8), original) == []
    with pytest.raises(InputError, match=r"original\.eval"):
        checked(dynamic(original), original)


def test_a_model_in_torchscript_is_only_partly_checked():
    assert checked(torch.jit.script(dynamic(network())), network())[1].partly_checked


@pytest.mark.slow
def test_an_exported_model_is_compared():
    model = torch.export.export(network(), (X,)).module()
    assert codes(model, network()) == []
    model.get_parameter("2.weight").mul_(1.02)
    assert codes(model, network()) == [("error", "wrong_conversion")]


@pytest.mark.slow
def test_a_packed_embedding_is_compared():
    bitsandbytes = pytest.importorskip("bitsandbytes")
    torch.manual_seed(0)
    original = nn.Sequential(nn.Embedding(100, 64))
    for scale, found in ((1, []), (1.1, [("error", "wrong_conversion")])):
        model = nn.Sequential(bitsandbytes.nn.Embedding4bit(100, 64, quant_type="nf4"))
        model[0].load_state_dict({"weight": original[0].weight * scale})
        assert codes(model.to("cpu"), original, torch.arange(8)[None]) == found


def test_an_overflow_in_a_quantised_model_points_to_check_model(tmp_path):
    model = Around(dynamic(network()), lambda y: (y.half() * 6e4 * 6e4).sigmoid())
    with crosscheck.watch(out=tmp_path, repro=False) as result:
        model(X)
    (finding,) = result._ready.results.runs[0].findings
    assert "original=" in finding.message


class Remembering(Around):
    def __init__(self):
        super().__init__(network())
        self.register_buffer("total", torch.zeros(16))
        self.last = 0

    def forward(self, x):
        y = self.inner(x) + self.total + self.last
        self.total += y.mean(0)
        self.last = y
        return y


def test_a_model_that_keeps_a_state_passes_and_is_left_as_it_was():
    model, original = dynamic(Remembering()), Remembering()
    assert codes(model, original) == []
    assert [(x.last, x.total.any()) for x in (model, original)] == [(0, False)] * 2


def test_the_compiled_kernels_of_a_quantised_model_are_not_shown_as_checked():
    assert checked(torch.compile(dynamic(network()), backend="eager"), network())[1].partly_checked


def test_noise_in_float_weights_is_not_taken_for_quantising():
    model = network()
    model[9].weight += 1e-3 * torch.randn(16, 64)
    assert codes(model, network()) == [("error", "wrong_conversion")]


def test_in_a_narrow_output_only_a_row_that_stands_out_counts():
    expected = torch.randn(100_000, 1, generator=torch.Generator().manual_seed(0))
    actual = expected + 0.11 * expected.flip(0)
    assert output_error(actual, expected).worst_row < 0.5
    actual[5] += 3
    assert output_error(actual, expected).worst_row > 1


@pytest.mark.slow
def test_the_fix_works_in_another_dtype_than_the_originals():
    torchao = pytest.importorskip("torchao.quantization")
    model, original, x = network((2,)), network((2,)), X.bfloat16()
    torchao.quantize_(model, torchao.Int8DynamicActivationInt8WeightConfig())
    exec(checked(model.bfloat16(), original, x)[1].errors[0].fix, {"model": model, "original": original})
    assert codes(model, original, x) == []


@pytest.mark.parametrize(("original", "words"), [(None, "original="), (Around(network()), "quantised ops")])
def test_quantising_by_functions_is_only_partly_checked(original, words):
    model = Around(network(), lambda y: torch.quantize_per_tensor(y, 0.02, 128, torch.quint8).dequantize())
    run = checked(model, original)[1]
    assert (run.partly_checked, run.errors, words in run.findings[0].message) == (True, (), True)
