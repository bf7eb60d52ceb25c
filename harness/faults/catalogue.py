"""The faults, each with the public bug report that it imitates, and the findings that `selftest` expects."""

import contextlib
import pkgutil
from dataclasses import dataclass, replace
from typing import Any

from harness.core import Kind
from reference import InputError, Model, suggestion
from reference.loading import PRESETS, Shape

_SMALL = replace(PRESETS["rwkv4-tiny"], layers=2)
_SMALL_7 = replace(PRESETS["rwkv7-tiny"], layers=2)
_WIDE = replace(PRESETS["rwkv4-wide"], layers=1)

_LIBRARIES = {"kernels": "pyopencl", "mlx_kernels": "mlx"}
"""By the file that holds a fault. The others are planted in torch."""

RECIPES = {
    **dict.fromkeys(("sgd", "adam", "foreach-adam", "fused-adamw", "fused-sgd"), "fp32"),
    "grad-scaler": "fp16",
}
"""The ways in which `selftest` trains its network, each with the dtype that it computes in."""


@dataclass(frozen=True)
class Plant:
    """What a worker needs to plant a fault. `location` names a `Planter`, as `module:function`."""

    location: str
    site: str | None = None

    @property
    def library(self) -> str:
        """The library that it is planted in. It affects every backend that uses this library."""
        return _LIBRARIES.get(self.location.partition(":")[0].rpartition(".")[2], "torch")

    def apply(self, model: Model | None = None) -> contextlib.AbstractContextManager[Any]:
        """Imports its library. The fault is active inside the returned context."""
        return pkgutil.resolve_name(self.location)(model, self.site)


@dataclass(frozen=True)
class Fault:
    """A bug that is planted on purpose. Its code is the function of the same name in `module`."""

    name: str
    module: str
    summary: str
    source: str | None
    shows_as: tuple[Kind, ...]
    """The root cause must be the first of these kinds. The others must be found as well."""
    site: str | None = None
    """Where it first changes a value in `model`. For a training fault, a module of the trained network."""
    op: str | None = None
    """For a fault that no model triggers: the probe that finds it."""
    device: str | None = None
    """`sim` or `opencl`, if it works only on that device."""
    dtypes: tuple[str, ...] = ("fp32", "fp16")
    """The dtypes in which it changes a value."""
    model: Shape = _SMALL
    """The model that `selftest` plants it in."""
    place: str | None = None
    """The projection or op to plant it in. `--fault NAME:PLACE` chooses another."""
    kernels: str | None = None
    half: str | None = None
    family: str = ""
    recipe: str | None = None
    """For a training fault: the one of `RECIPES` that triggers it."""
    preset: str = "llama-tiny"
    """For a fault in MLX: the model that `selftest` plants it in, in place of `model`."""
    bits: int | None = None
    """For a fault in MLX: what that model is quantised to."""
    mlx_op: str | None = None
    """For a fault in MLX: the op that must be blamed."""

    @property
    def training(self) -> bool:
        """Whether only a training script triggers it."""
        return self.recipe is not None

    @property
    def library(self) -> str:
        return self.plant.library

    @property
    def needs_the_model(self) -> bool:
        """Whether it needs the model's weights to recognise its site."""
        return self.name in ("projection-gain", "key-overflow", "skipped-rescale")

    @property
    def opencl_options(self) -> dict[str, Any]:
        """The fields of a candidate that the fault needs."""
        return {name: value for name, value in (("kernels", self.kernels), ("half", self.half)) if value}

    @property
    def plant(self) -> Plant:
        return Plant(f"harness.faults.{self.module}:{self.name.replace('-', '_')}", self.place)


_github = "https://github.com/{}".format
_torch = "https://github.com/pytorch/pytorch/issues/{}".format

_WRONG: tuple[Kind, ...] = ("mismatch",)
_FAST: tuple[Kind, ...] = ("mismatch", "suspiciously_fast")
_NAN: tuple[Kind, ...] = ("non_finite",)
_TOKEN: tuple[Kind, ...] = ("invalid_token",)
_UNSUPPORTED: tuple[Kind, ...] = ("unsupported_op",)
_FIRST_MATMUL = "blocks.0.att.receptance"
_ONCE = ("fp32",)
"""For a fault in int64. One run is enough, because int64 is probed together with the first dtype."""


def _training(
    name: str,
    module: str,
    summary: str,
    site: str | None = None,
    *,
    recipe: str = "sgd",
    shows_as: tuple[Kind, ...] = _WRONG,
    source: str | None = None,
) -> Fault:
    return Fault(name, module, summary, source, shows_as, site, dtypes=(RECIPES[recipe],), recipe=recipe)


def _in_mlx(name: str, op: str, summary: str, thread: str | None, site: str | None, **others: Any) -> Fault:
    source = thread and _github(f"ml-explore/mlx/{thread}")
    kinds = others.pop("shows_as", _WRONG)
    return Fault(f"mlx-{name}", "mlx_kernels", summary, source, kinds, site, mlx_op=op, **others)


_ATTENTION, _MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
_SDPA = "mx.fast.scaled_dot_product_attention"

# fmt: off
_FAMILIES = {
    "invalid-token": [
        Fault("int64-min-token", "values", "argmax and multinomial return the smallest int64", _torch(99160),
              _TOKEN),
    ],
    "wrong-selection": [
        Fault("zero-probability-draw", "values", "90 of 20,000 draws pick a token of probability zero",
              _torch(192577), _TOKEN, op="multinomial"),
        Fault("flattened-draws", "values", "multinomial samples from the square roots of its weights", None,
              _TOKEN, op="multinomial"),
        Fault("topk-past-16", "values", "topk returns zeros after its first 16 results", _torch(78915),
              _WRONG, op="topk"),
    ],
    "layout-ignored": [
        Fault("norm-ignores-offset", "values", "layer_norm ignores its input's storage offset",
              _torch(131750), _WRONG, op="layer_norm"),
        Fault("product-ignores-strides", "products",
              "A matmul reads strided weights as if they were contiguous", _torch(161641), _WRONG, op="mm"),
        Fault("cast-misplaces-offset", "transfers", "A copy to the host with a cast misreads a view's offset",
              _torch(194344), _WRONG, op="to the host with a cast", device="sim"),
        Fault("state-ignores-head", "kernels", "All RWKV-7 heads use the first head's state",
              _github("BlinkDL/RWKV-LM/issues/241"), _WRONG, "blocks.0.att.state", device="opencl",
              model=_SMALL_7),
    ],
    "bad-write": [
        Fault("fill-overruns", "values", "Zeroing a view also zeroes the rest of its storage", _torch(114692),
              _WRONG, op="fill_"),
        Fault("fp64-copy-writes-nothing", "transfers", "A copy to the host as fp64 leaves zeros",
              _torch(197715), _WRONG, op="to the host as fp64", device="sim"),
        Fault("overlapping-shift", "values", "A token shift copies the first token's row over all later rows",
              _torch(197829), _WRONG, "blocks.0.att.shift"),
        Fault("unwritten-tail", "kernels", "Elementwise kernels leave their last partial block unwritten",
              None, _WRONG, "emb", device="opencl"),
    ],
    "size-threshold": [
        Fault("wide-product", "products", "A matmul with over 32,768 columns is wrong after column 1,024",
              _torch(116769), _WRONG, "head", model=_WIDE),
        Fault("large-table-zero-rows", "values",
              "An embedding table of over 2^25 elements (2^31 in the report) returns zero rows",
              _torch(188756), _WRONG, "emb", model=_WIDE),
        Fault("abs-through-fp32", "values", "abs rounds integers through fp32", _torch(190052), _WRONG,
              op="abs", dtypes=_ONCE),
        Fault("repeat-as-int32", "values", "repeat_interleave silently casts int64 to int32", _torch(87219),
              _WRONG, op="repeat_interleave", dtypes=_ONCE),
    ],
    "tail-tile": [
        Fault("tail-spill", "products", "A matmul's last partial block overwrites the start of the next row",
              _torch(196681), _WRONG, "head"),
        Fault("no-row-guard", "kernels", "A matmul writes past its last row",
              _github("ggml-org/llama.cpp/pull/25640"), _WRONG, "head", device="opencl", kernels="cpu"),
        Fault("no-tail-guard", "kernels", "Elementwise kernels have no bounds check",
              _github("ggml-org/llama.cpp/pull/25640"), _WRONG, "emb", device="opencl"),
        Fault("dropped-tail", "kernels", "A matmul leaves the last partial block out of its sum", None,
              _WRONG, "blocks.0.att.w2", device="opencl", model=_SMALL_7),
        Fault("softmax-short-sum", "values",
              "softmax leaves four terms out of its sum at odd widths from 513 to 1,023", _torch(143644),
              _WRONG, op="softmax"),
    ],
    "precision-loss": [
        Fault("projection-gain", "products", "One projection is 1% too large", None, _WRONG,
              "blocks.1.ffn.key", place="blocks.1.ffn.key"),
        Fault("op-gain", "values", "Every result of one op is 1% too large: sigmoid, or OP with op-gain:OP",
              None, _WRONG, "blocks.0.att.receptance.sigmoid", place="sigmoid"),
        Fault("tf32", "products", "fp32 matmuls use TF32, although no flag allows it", _torch(53635),
              ("precision",), _FIRST_MATMUL, dtypes=("fp32",)),
        Fault("sums-in-16-bits", "products", "16-bit matmuls accumulate in 16 bits", _torch(83863),
              ("precision",), _FIRST_MATMUL, dtypes=("fp16",)),
    ],
    "non-finite": [
        Fault("key-overflow", "products", "One projection is scaled up in fp16, and overflows",
              _github("BlinkDL/ChatRWKV/pull/155"), _NAN, "blocks.0.att.key", place="blocks.0.att.key"),
        Fault("tanh-by-exp", "values", "tanh is computed from exponentials, and returns NaN above 44",
              _torch(172406), _NAN, op="tanh"),
        Fault("fast-math-exp", "values", "exp returns NaN instead of infinity when it overflows",
              _github("ggml-org/ggml/pull/1526"), _NAN, op="exp"),
        Fault("eps-rounds-to-zero", "values", "normalize's eps rounds to zero in fp32, as it does in fp16",
              _torch(32137), _NAN, op="normalize", dtypes=("fp32",)),
        Fault("skipped-rescale", "products",
              "The residual stream is halved, but not the weights that add to it",
              _github("huggingface/transformers/issues/23848"), _WRONG, "blocks.6.att.output",
              dtypes=("fp16",), model=PRESETS["rwkv4-tiny"]),
    ],
    "dtype-misread": [
        Fault("norm-misreads-weights", "values", "layer_norm reads fp32 weights as its input's 16-bit dtype",
              _torch(190054), _WRONG, op="layer_norm with fp32 weights", dtypes=("fp16",)),
        Fault("half-read-as-bfloat", "kernels", "A matmul's vector loads read fp16 bits as bf16", None,
              _WRONG, _FIRST_MATMUL, device="opencl", dtypes=("fp16",), kernels="cpu"),
    ],
    "history-dependent": [
        Fault("first-call-untransposed", "products", "The first matmul of each shape skips a transpose",
              _torch(85224), _WRONG, _FIRST_MATMUL),
        Fault("cached-answers", "products", "A matmul ignores its input, and returns a cached result", None,
              _WRONG, _FIRST_MATMUL),
    ],
    "race-or-barrier": [
        Fault("late-upload", "transfers", "A non-blocking upload reads its source after it is freed",
              _torch(189690), _WRONG, op="to the device", device="sim"),
        Fault("racing-product", "products", "One matmul result in 100 is read when only half is written",
              None, _WRONG),
        Fault("missing-barrier", "kernels", "Local memory is reused while it is still being read",
              _github("ggml-org/llama.cpp/pull/26434"), _WRONG, "blocks.0.ln0", device="opencl",
              kernels="gpu"),
        Fault("skipped-reduction-level", "kernels", "A tree reduction skips its last level",
              _github("pocl/pocl/issues/1390"), _WRONG, "blocks.0.ln0", device="opencl", kernels="gpu"),
    ],
    "masked-error": [
        Fault("maximum-drops-nan", "values", "maximum ignores NaN", _torch(143976), _WRONG, op="maximum"),
        Fault("embedding-accepts-bad-ids", "values", "An id outside the vocabulary returns a zero row",
              _torch(144824), _WRONG, op="embedding"),
        Fault("stale-buffers", "products", "Matmuls return an earlier result of the same shape",
              _torch(193571), _WRONG, "blocks.0.att.key"),
    ],
    "timing": [
        Fault("fast-gibberish", "transfers", "Every token is embedded as token 0, and matmuls are skipped",
              _github("BlinkDL/ChatRWKV/issues/5"), _FAST, "emb", device="sim", model=_WIDE),
        Fault("skipped-work", "products", "Matmuls do only 1/16 of their work", None, _FAST, _FIRST_MATMUL,
              device="sim", model=_WIDE),
        Fault("wrong-when-timed", "transfers", "Matmuls are skipped after the first synchronize", None, _FAST,
              device="sim", model=_WIDE),
        Fault("early-synchronize", "transfers", "synchronize returns before the device has finished",
              _torch(152199), ("suspiciously_fast",), device="sim", model=_WIDE),
        Fault("cpu-fallback", "transfers", "cumsum falls back to the CPU",
              _github("computational-cell-analytics/micro-sam/pull/176"), _UNSUPPORTED, op="cumsum",
              device="sim"),
        Fault("hang", "failures", "The first one-token call never returns",
              _github("BlinkDL/ChatRWKV/issues/5"), ("timeout",)),
    ],
    "crash": [
        Fault("abort", "failures", "The driver aborts at the first one-token call", None, ("crash",)),
        Fault("out-of-memory", "failures", "Memory runs out at the first one-token call", None, ("crash",)),
        Fault("late-error", "transfers", "sigmoid fails, and the error shows only at the next read", None,
              ("crash",), device="sim"),
        Fault("multinomial-aborts", "failures",
              "multinomial with replacement aborts on 32,768 or more tokens", _torch(86279), ("crash",),
              op="multinomial"),
        Fault("no-cumsum", "failures", "The device does not support cumsum", _torch(77764), _UNSUPPORTED),
        Fault("no-int64-cumsum", "failures", "cumsum does not support int64", _torch(141786), _UNSUPPORTED,
              op="cumsum", dtypes=_ONCE),
        Fault("no-half-extension", "kernels", "Native-half kernels are built on a device without cl_khr_fp16",
              _github("tinygrad/tinygrad/issues/4206"), ("build_error",), device="opencl", dtypes=("fp16",),
              half="native"),
    ],
    "wrong-gradient": [
        _training("conv-grad-drops-sample", "gradients",
                  "A convolution's weight gradient leaves out the last sample", "features.4"),
        _training("conv-bias-grad-averaged", "gradients",
                  "A convolution's bias gradient is a mean over the batch, not a sum", "features.4"),
        _training("batch-norm-grad-layout", "gradients",
                  "Batch norm's backward reads a channels-last input as if it were contiguous", "features.1",
                  source=_torch(175189)),
        _training("batch-norm-grad-nan", "gradients", "Batch norm's backward gives NaN in the last channel",
                  "features.1", shows_as=_NAN),
        _training("layer-norm-grad-fixed-stats", "gradients",
                  "Layer norm's backward treats the mean and variance as constants", "attention.norm"),
        _training("group-norm-grad-first-stats", "gradients",
                  "Group norm's backward uses the first sample's statistics for all", "features.5"),
        _training("softmax-grad-diagonal", "gradients",
                  "softmax's backward uses only the diagonal of its Jacobian", "pool.1"),
        _training("log-softmax-grad-short-sum", "gradients",
                  "log_softmax's backward leaves the last class out of its sum", "loss"),
        _training("nll-grad-counts-ignored", "gradients",
                  "nll_loss's backward counts ignored labels in its mean", "loss"),
        _training("attention-grad-unscaled", "gradients",
                  "Fused attention leaves its scale out of the query's gradient", "attention"),
        _training("gelu-grad-approximate", "gradients", "GELU's backward always uses the tanh approximation",
                  "head.1"),
        _training("relu-grad-at-zero", "gradients", "ReLU's backward tests for >= 0 instead of > 0",
                  "features.2"),
        _training("max-pool-grad-overwrites", "gradients",
                  "Max pooling's backward does not add up windows that overlap", "features.3"),
        _training("embedding-grad-overwrites", "gradients",
                  "An embedding's backward does not add up repeated ids", "embedding"),
        _training("lstm-grad-drops-cell", "gradients",
                  "An LSTM's backward ignores the gradient of the last cell state", "lstm"),
        _training("tanh-grad-overwrites-input", "gradients",
                  "tanh's backward also writes its result over the incoming gradient", "gate"),
        _training("silu-grad-goes-stale", "gradients",
                  "From its third call of a shape, SiLU's backward reads the second call's input",
                  "features.6"),
    ],
    "wrong-statistic": [
        _training("saved-rstd-unbiased", "statistics",
                  "Layer norm saves the rstd of the unbiased variance for its backward", "attention.norm"),
        _training("running-var-biased", "statistics",
                  "Batch norm updates its running variance with the biased variance", "features.1"),
        _training("running-mean-not-stored", "statistics", "Batch norm never updates its running mean",
                  "features.1"),
    ],
    "wrong-update": [
        _training("foreach-skips-last", "optimizers", "_foreach_addcdiv_ skips its last tensor",
                  recipe="foreach-adam"),
        _training("strided-update-lost", "optimizers",
                  "addcmul_ and addcdiv_ write nothing to a non-contiguous tensor", recipe="adam"),
        _training("adamw-does-nothing", "optimizers", "Fused AdamW does nothing", recipe="fused-adamw"),
        _training("adamw-no-bias-correction", "optimizers", "Fused AdamW leaves out its bias correction",
                  recipe="fused-adamw"),
        _training("adamw-state-not-stored", "optimizers", "Fused AdamW does not store its second moment",
                  recipe="fused-adamw"),
        _training("sgd-ignores-nesterov", "optimizers", "Fused SGD ignores nesterov=True",
                  recipe="fused-sgd"),
        _training("unscale-misses-infinity", "optimizers", "GradScaler's unscale does not report an overflow",
                  recipe="grad-scaler"),
        _training("unscale-keeps-scale", "optimizers", "GradScaler's unscale leaves the gradients scaled",
                  recipe="grad-scaler"),
    ],
    "wrong-noise": [
        _training("dropout-wrong-rate", "draws", "Dropout draws its mask twice, and so drops too many values",
                  "dropout", shows_as=_TOKEN),
        _training("strided-fill-lost", "draws",
                  "normal_, uniform_ and bernoulli_ write nothing to a non-contiguous tensor", "noise",
                  shows_as=_TOKEN, source=_torch(165267)),
    ],
    "mlx": [
        _in_mlx("qmm-skips-last-tile", "mx.quantized_matmul",
                "A quantised matmul leaves the outputs after its last whole tile of 64 at zero",
                "issues/4250", f"{_ATTENTION}.k_proj", bits=4),
        _in_mlx("qmm-large-batch", "mx.quantized_matmul",
                "From 64 rows on, a quantised matmul leaves the last 16 terms out of each sum", "pull/3912",
                f"{_ATTENTION}.q_proj", bits=4),
        _in_mlx("matmul-large-batch", "mx.matmul",
                "From 64 rows on, a matmul's last partial tile of rows repeats its first", "issues/3586",
                f"{_ATTENTION}.q_proj"),
        _in_mlx("matmul-gain", "mx.matmul", "Every matmul is 1% too large", None, f"{_ATTENTION}.q_proj"),
        _in_mlx("matmul-in-fp16", "mx.matmul", "An fp32 matmul rounds its operands to fp16", "issues/3953",
                f"{_ATTENTION}.q_proj", dtypes=("fp32",), shows_as=("precision",)),
        _in_mlx("sorted-gather-stride", "mx.gather_mm",
                "With sorted indices, the experts' matmul reads its rows one element apart", "issues/4253",
                f"{_MLP}.experts", dtypes=("fp32",), preset="mixtral-tiny"),
        _in_mlx("rope-first-head", "mx.fast.rope", "For a single token, rope rotates only the first head",
                "issues/3494", _ATTENTION),
        _in_mlx("rope-offset", "mx.fast.rope", "After the first call, rope starts one position early", None,
                _ATTENTION),
        _in_mlx("causal-mask-ahead", _SDPA, "The causal mask lets each token see the next one", None,
                _ATTENTION),
        _in_mlx("decode-wrong-kv-head", _SDPA, "For a single token, grouped attention reads wrong key heads",
                "pull/4431", _ATTENTION),
        _in_mlx("norm-sums-in-bf16", "mx.fast.rms_norm", "RMSNorm keeps its sum of squares in bf16",
                "pull/3909", "model.layers.0.input_layernorm"),
        _in_mlx("stale-cache-start", "mx.array.__setitem__",
                "A slice update of one token writes at the previous position", "issues/3880", _ATTENTION),
        _in_mlx("fused-kernel-mixed-up", "mx.compile", "A compiled SiLU runs the fused kernel of a fast GELU",
                "issues/2647", _MLP),
        _in_mlx("argmax-first-block", "mx.argmax", "argmax looks only at the first 64 values", None, None,
                shows_as=_TOKEN),
        _in_mlx("missing-kernel", "mx.fast.rope", "rope's kernel for a single token aborts the process",
                "issues/959", None, shows_as=("crash",)),
    ],
}
# fmt: on

FAULTS = {
    fault.name: replace(fault, family=family) for family, faults in _FAMILIES.items() for fault in faults
}


def find_fault(text: str) -> Fault:
    name, _, site = text.partition(":")
    if name not in FAULTS:
        hint = suggestion(name, FAULTS)
        raise InputError(f"There is no fault {name!r}.{hint} `crosscheck faults` lists them.")
    if site and not FAULTS[name].place:
        raise InputError(f"The fault {name} takes no site. Use --fault {name}.")
    return replace(FAULTS[name], place=site) if site else FAULTS[name]
