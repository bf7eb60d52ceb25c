import ctypes
import functools
import gc
import inspect
import sys
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checking import DTYPES, backward, problems, verdicts
from functorch.compile import make_boxed_func
from own_kernels import in_numpy, own_references, plain_silu, silu_function, silu_op, silu_values
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

import crosscheck
from crosscheck import register_reference
from harness import capture
from reference import InputError


@pytest.fixture(autouse=True)
def _references():
    torch._dynamo.reset()
    with own_references():
        yield


def codes(work, fault=None):
    return [code for _, code in problems(work, fault)]


def train(kernel, dtype=torch.float32):
    x = torch.randn(8, 40).to(dtype).requires_grad_()
    backward(kernel(x * 2) * 3)


def as_op(*gains):
    return (op := silu_op(*gains)), op


def as_packet(*gains):
    packet = silu_op(*gains)._opoverload.overloadpacket
    return packet, packet


def as_op_name(*gains):
    return (op := silu_op(*gains))._qualname, op


def as_function_class(*gains):
    return (function := silu_function(*gains)), function.apply


def as_closure(*gains):
    function = silu_function(*gains)

    def launch(x, flat=True):
        return function.apply(x.reshape(-1)).view(x.shape) if flat else None

    return launch, launch


def as_module_class(*gains):
    class Layer(nn.Module):
        def forward(self, x):
            return silu_function(*gains).apply(x)

    return Layer, Layer()


def as_name_in_module(*gains):
    module = sys.modules["some_kernels"] = types.ModuleType("some_kernels")
    module.silu = functools.partial(silu_function(*gains).apply)
    return "some_kernels:silu", lambda x: module.silu(x)


FORMS = [as_op, as_packet, as_op_name, as_function_class, as_closure, as_module_class, as_name_in_module]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("gains", "expected"), [((1, 1), []), ((1.0001, 1), ["wrong_values"]), ((1, 1.0001), ["wrong_gradient"])]
)
def test_each_form_of_a_kernel_is_checked_forward_and_backward(form, gains, expected):
    target, kernel = form(*gains)
    register_reference(target, plain_silu)
    assert codes(lambda: train(kernel)) == expected


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("gain", [1, 1.02])
def test_a_16_bit_kernel_is_held_to_its_dtype(dtype, gain):
    register_reference(function := silu_function(gain), F.silu)
    assert codes(lambda: train(function.apply, dtype)) == ["wrong_values"] * (gain != 1)


def test_a_reference_may_be_registered_inside_the_watch():
    def work():
        register_reference(function := silu_function(1.01), plain_silu)
        function.apply(torch.randn(9))

    assert codes(work) == ["wrong_values"]


def test_a_function_keeps_its_signature_and_gets_its_code_back():
    launch, _ = as_closure()
    code, seen = launch.__code__, []
    register_reference(launch, plain_silu)
    verdicts(lambda: seen.append(inspect.signature(launch)))
    assert (str(seen[0]), launch.__code__, vars(launch)) == ("(x, flat=True)", code, {})


def test_an_op_is_checked_when_torchscript_calls_it():
    op = silu_op(1.01)
    register_reference(op, plain_silu)
    source = f"def f(x):\n    return torch.ops.{op._qualname.replace('::', '.')}(x)\n"
    assert codes(lambda: torch.jit.CompilationUnit(source).f(torch.randn(9))) == ["wrong_values"]


@pytest.mark.parametrize("gain", [1, 1.001])
def test_a_modules_weights_get_their_gradients_checked(gain):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return in_numpy(np.multiply, x, weight)

        @staticmethod
        def backward(ctx, grad):
            x, weight = ctx.saved_tensors
            return grad * weight, (grad * x).sum(0) * gain

    class Layer(nn.LayerNorm):
        def forward(self, x):
            return Scale.apply(x, self.weight)

    register_reference(Layer, lambda self, x: x * self.weight)
    wrong = [verdict.wrong.detail for verdict in verdicts(lambda: train(Layer(40))) if verdict.wrong]
    assert [detail.partition(":")[0] for detail in wrong] == ["In the gradient of self.weight"] * (gain != 1)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("gain", [1, 1.001])
def test_a_kernel_in_a_checkpoint(reentrant, gain):
    register_reference(function := silu_function(1, gain), plain_silu)
    kernel = functools.partial(checkpoint, lambda x: function.apply(x.sin()).cos(), use_reentrant=reentrant)
    assert codes(lambda: train(kernel)) == ["wrong_gradient"] * (gain != 1)


def test_outputs_made_from_each_other_and_gradients_for_some_inputs_are_no_alarm():
    function = silu_function()

    def kernel(x, w):
        first = function.apply(x) + x.sin()
        return first, first * w

    def plain(x, w):
        return (first := plain_silu(x) + x.sin()), first * w

    def work():
        x, w = (torch.randn(30, requires_grad=True) for _ in range(2))
        first, second = kernel(x, w)
        for outputs, inputs in [
            (first.sum() + second.sum(), [x, w]),
            (second.sum(), [w]),
            (first.sum(), [x]),
        ]:
            torch.autograd.grad(outputs, inputs, retain_graph=True)

    register_reference(kernel, plain)
    assert [(x.op, x.status) for x in verdicts(work) if "kernel" in x.op] == [("kernel", "right")] * 4


def test_a_kernel_that_cuts_the_gradient_of_an_input_is_wrong():
    def kernel(x, bias):
        return silu_values(x) + bias

    register_reference(kernel, lambda x, bias: plain_silu(x) + bias)
    x, bias = (torch.randn(30, requires_grad=True) for _ in range(2))
    assert codes(lambda: backward(kernel(x, bias))) == ["wrong_gradient"]


@pytest.mark.parametrize(("slope", "gain"), [(0.0, 1), (1.0, 1), (1.0, 1.001)])
def test_either_side_of_a_kink_is_right_and_nothing_else(slope, gain):
    class Relu(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return in_numpy(lambda x: np.maximum(x, 0), x)

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * torch.where(x == 0, slope, (x > 0) * gain)

    register_reference(Relu, F.relu)
    x = torch.randn(2000).round().requires_grad_()
    assert codes(lambda: Relu.apply(x).sum().backward()) == ["wrong_gradient"] * (gain != 1)


def test_writes_must_match_those_of_the_reference():
    def kernel(x, out, spoils):
        out.copy_(silu_values(x))
        x[0] *= 1 + spoils

    def plain(x, out, spoils):
        out.copy_(plain_silu(x))

    def with_scratch(x, out, spoils):
        plain(x, out, spoils)
        x.fill_(torch.nan)

    register_reference(kernel, plain)
    assert codes(lambda: kernel(torch.randn(9), torch.zeros(9), False)) == []
    assert codes(lambda: kernel(torch.randn(9), torch.zeros(9), True)) == ["stray_write"]
    register_reference(kernel, with_scratch)
    assert codes(lambda: kernel(torch.randn(9), torch.zeros(9), True)) == []
    register_reference(kernel, lambda x, out, spoils: plain(-x, out, spoils))
    assert codes(lambda: kernel(torch.randn(9), torch.zeros(9), False)) == ["wrong_values"]


def expm1_from_exp(x, gain=1.0):
    return in_numpy(lambda x: np.float32(gain) * (np.exp(x) - 1), x)


def norm_in_steps(x, gain=1.0):
    return (x - x.mean(-1, keepdim=True)) * gain


@pytest.mark.parametrize(
    ("kernel", "plain", "x", "gain"),
    [
        (expm1_from_exp, torch.expm1, torch.logspace(-5, 0, 99), 1.0001),
        (
            norm_in_steps,
            lambda x: (x.float() - x.float().mean()).half(),
            (torch.arange(999.0).sin() + 1.3003).half(),
            1.05,
        ),
    ],
)
def test_cheaper_steps_are_a_warning_and_a_fault_beside_them_is_an_error(kernel, plain, x, gain):
    register_reference(kernel, lambda x, gain: plain(x))
    assert codes(lambda: kernel(x, 1.0)) == ["cheaper_arithmetic"]
    assert codes(lambda: kernel(x, gain)) == ["wrong_values"]


def test_an_fp32_state_that_was_rounded_to_16_bits_is_an_error():
    def step(state, x):
        return (state + x).bfloat16().float()

    register_reference(step, lambda state, x: state + x.float())
    assert codes(lambda: step(torch.randn(64), torch.randn(64).bfloat16())) == ["wrong_values"]


def test_a_result_in_a_narrower_dtype_than_its_inputs_is_an_error():
    def kernel(x):
        return x.half()

    register_reference(kernel, torch.clone)
    assert codes(lambda: kernel(torch.randn(9))) == ["wrong_shape"]


@pytest.mark.parametrize(
    ("plain", "reason", "note"),
    [
        (lambda x: x.nothing, "reference_failed", "AttributeError"),
        (lambda x: torch.from_numpy(x.numpy()), "reference_failed", "outside torch"),
        (lambda x: (x, x), "reference_failed", "returns 2 values"),
        (lambda x: None, "reference_failed", "returns 0 values"),
        (lambda x: x * torch.nan, "reference_failed", "only NaN"),
        (lambda x: x + torch.rand(9), "hidden_randomness", None),
        (lambda x: (x + 1e9) - 1e9, "ill_conditioned", None),
    ],
)
def test_a_reference_that_cannot_decide_gives_no_pass(plain, reason, note):
    def kernel(x):
        return torch.zeros(9)

    register_reference(kernel, plain)
    seen, notes, x = [], [], torch.randn(9)
    with capture.watching(lambda verdict, _: seen.append(verdict), note=notes.append):
        kernel(x)
    assert [(verdict.wrong, verdict.not_checked) for verdict in seen] == [(None, reason)]
    assert [note in text for text in notes] == [True] * bool(note)


def test_the_reference_changes_none_of_the_programs_state():
    count = torch.zeros(())

    def plain(x):
        count.add_(1)
        return plain_silu(x)

    register_reference(function := silu_function(), plain)
    assert (codes(lambda: train(function.apply)), count) == ([], 0)


def test_the_check_keeps_no_graph_alive():
    register_reference(function := silu_function(), plain_silu)
    kept = []

    def work():
        gc.disable()
        x = torch.randn(9, requires_grad=True)
        function.apply(x.sin()).sum().backward()
        kept.append(weakref.ref(x))

    try:
        verdicts(work)
        assert kept[0]() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("kernel", "text"),
    [("nowhere:f", "cannot be found"), ("f", "module:function"), (nn.ReLU(), "class"), (3, "not a kernel")],
)
def test_a_bad_kernel_gets_an_error_with_the_fix(kernel, text):
    with pytest.raises(InputError, match=text):
        register_reference(kernel, plain_silu)


def compiled(kernel, **options):
    return torch.compile(lambda x: kernel(x.sin()).cos(), backend="aot_eager", **options)


@pytest.mark.parametrize("form", [as_op, as_function_class, as_closure, as_module_class])
@pytest.mark.parametrize("gains", [(1, 1), (1.001, 1), (1, 1.001)])
def test_a_kernel_is_checked_under_torch_compile(form, gains):
    target, kernel = form(*gains)
    register_reference(target, plain_silu)
    found = problems(lambda: train(compiled(kernel)))
    assert bool(found) == (gains != (1, 1))
    assert {code for _, code in found} <= {"wrong_values", "wrong_gradient"}
    assert gains[0] == 1 or found[0][0] != "torch.compile"


def test_fullgraph_still_compiles():
    def kernel(x):
        return x * 2

    register_reference(kernel, lambda x: x + x)
    assert codes(lambda: train(compiled(kernel, fullgraph=True))) == []


@pytest.mark.parametrize("step", [None, "sin", "cos", "backward"])
def test_a_graph_is_checked_on_both_sides_of_a_custom_op_with_no_reference(step):
    def compiler(graph, _, spoiled=step):
        for node in graph.graph.nodes:
            if str(node.target).startswith(f"aten.{spoiled}."):
                node.target = lambda *args, op=node.target: op(*args) * 1.001
        return make_boxed_func(torch.fx.Interpreter(graph).run)

    in_backward = functools.partial(compiler, spoiled="neg" if step == "backward" else None)
    op, backend = silu_op(), aot_autograd(fw_compiler=compiler, bw_compiler=in_backward)
    kernel, x = (
        torch.compile(lambda x: op(x.sin()).cos(), backend=backend),
        torch.randn(99, requires_grad=True),
    )
    found = problems(lambda: backward(kernel(x)))
    assert [code for name, code in found if name != "torch.compile"] == ["custom_op"] * 2
    assert {code for name, code in found if name == "torch.compile"} == ({"wrong_values"} if step else set())


class WithKernel(nn.Sequential):
    def __init__(self, kernel):
        super().__init__(nn.Linear(16, 16), nn.Linear(16, 4))
        self.kernel = kernel

    def forward(self, x):
        return self[1](self.kernel(self[0](x)))


@pytest.mark.parametrize("has_reference", [False, True])
@pytest.mark.parametrize("is_op", [False, True])
def test_check_model_gives_a_kernel_no_fp64(tmp_path, has_reference, is_op):
    dtypes = set()

    def relu(x: torch.Tensor) -> torch.Tensor:
        y = torch.zeros_like(x)
        addresses = x.data_ptr(), y.data_ptr()
        dtypes.add(x.dtype)
        source, target = (np.ctypeslib.as_array((ctypes.c_float * 48).from_address(at)) for at in addresses)
        target[:] = np.maximum(source, 0)
        return y

    op = (
        torch.library.custom_op(f"own_kernels::relu{has_reference}", relu, mutates_args=()) if is_op else relu
    )
    if has_reference:
        register_reference(op, F.relu)
    result = crosscheck.check_model(WithKernel(lambda x: op(x)), torch.randn(3, 16), out=tmp_path)
    assert (result.verdict, dtypes, result.not_checked.empty) == ("pass", {torch.float32}, has_reference)


@pytest.mark.parametrize(("gain", "expected"), [(1, []), (1.01, ["wrong_values"])])
def test_an_op_that_is_defined_later_is_checked_in_torchscript(gain, expected):
    namespace = f"later{len(expected)}"
    register_reference(f"{namespace}::silu", plain_silu)

    def work():
        with torch.library._scoped_library(namespace, "DEF") as library:
            library.define("silu(Tensor x) -> Tensor")
            library.impl("silu", lambda x: silu_values(x, gain), "CompositeImplicitAutograd")
            script = torch.jit.CompilationUnit(f"def f(x):\n    return torch.ops.{namespace}.silu(x)\n")
            script.f(torch.randn(40))

    assert codes(work) == expected
    assert not capture.unused_references()


@pytest.mark.parametrize(("gain", "expected"), [(2 + 2**-22, []), (2.01, ["wrong_values"])])
def test_an_output_that_already_holds_the_exact_result_is_still_an_output(gain, expected):
    @torch.library.custom_op(f"rewriting::double{len(expected)}", mutates_args=["y"])
    def double(x: torch.Tensor, y: torch.Tensor) -> None:
        y.copy_(x * gain)

    def plain(x, y):
        y.copy_(x * 2)

    register_reference(double, plain)
    x = torch.randn(40)
    assert codes(lambda: double(x, x * 2)) == expected


def test_a_write_beside_an_output_that_already_holds_the_exact_result_is_caught():
    @torch.library.custom_op("rewriting::half_of_it", mutates_args=["y"])
    def double(x: torch.Tensor, y: torch.Tensor) -> None:
        y[:20] = x[:20] * 2
        y[20] *= 1.0001

    def plain(x, y):
        y[:20] = x[:20] * 2

    register_reference(double, plain)
    x = torch.randn(40)
    assert codes(lambda: double(x, x * 2)) == ["wrong_values"]


@pytest.mark.parametrize(("gain", "expected"), [(2, []), (2.01, ["wrong_values"] * 2)])
def test_an_op_that_writes_to_its_argument_is_checked_in_a_functionalised_graph(gain, expected):
    @torch.library.custom_op(f"writing::double{len(expected)}", mutates_args=["y"])
    def double(x: torch.Tensor, y: torch.Tensor) -> None:
        y.copy_(x * gain)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def model(x):
        double(x.sin(), y := torch.empty_like(x))
        return y.cos()

    def plain(x, y):
        y.copy_(x * 2)

    register_reference(double, plain)
    assert codes(lambda: model(torch.randn(40))) == expected


def test_a_module_may_have_a_parametrization():
    class Projection(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    register_reference(Projection, lambda self, x: F.linear(x, self.weight))
    assert codes(lambda: train(nn.utils.parametrizations.weight_norm(Projection(40, 8)))) == []


@pytest.mark.parametrize(("kernel", "text"), [("os:sep", "is a str"), (functools.partial, "Give its method")])
def test_what_cannot_be_intercepted_is_refused(kernel, text):
    with pytest.raises(InputError, match=text):
        register_reference(kernel, torch.sin)


def test_a_gradient_penalty_through_a_function_of_several_ops_is_no_alarm():
    def layer(x, w):
        return (x @ w.T).tanh()

    def work():
        x, w = torch.randn(4, 8, requires_grad=True), torch.randn(3, 8, requires_grad=True)
        y = layer(x, w).square().sum()
        (y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()).backward()

    register_reference(layer, lambda x, w: F.linear(x, w).tanh())
    assert codes(work) == ["second_order"]


@pytest.mark.parametrize(("gain", "expected"), [(1, []), (2, ["reference_failed"] * 2)])
def test_a_hook_that_changes_a_submodules_output_is_no_alarm(gain, expected):
    class Block(nn.Sequential):
        def forward(self, x):
            return self[0](x).tanh()

    register_reference(Block, lambda self, x: self[0](x).tanh())
    (block := Block(nn.Linear(40, 8)))[0].register_forward_hook(lambda module, inputs, y: gain * y)
    assert codes(lambda: train(block)) == expected


@pytest.mark.parametrize(
    ("decay_gain", "state_gain", "expected"),
    [(1, 1, "cheaper_arithmetic"), (1.01, 1, "wrong_gradient"), (1, 1.001, "wrong_gradient")],
)
def test_a_decays_gradient_from_a_difference_is_a_warning_that_hides_no_error(
    decay_gain, state_gain, expected
):
    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, decay, state, key):
            ctx.save_for_backward(decay, key, y := decay.exp() * state + key)
            return y

        @staticmethod
        def backward(ctx, grad):
            decay, key, y = ctx.saved_tensors
            return (y * grad - key * grad) * decay_gain, grad * decay.exp() * state_gain, grad

    def work():
        backward(
            Step.apply(
                *(x.requires_grad_() for x in (-torch.rand(64), torch.randn(64), torch.randn(64) * 300))
            )
        )

    register_reference(Step, lambda decay, state, key: decay.exp() * state + key)
    assert codes(work) == [expected]
