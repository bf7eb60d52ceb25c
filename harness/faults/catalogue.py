"""The faults, each with the public report that it re-enacts and what `selftest` expects of the checks."""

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


@dataclass(frozen=True)
class Plant:
    """All that a worker is told."""

    location: str
    site: str | None = None

    def apply(self, model: Model | None = None) -> contextlib.AbstractContextManager[Any]:
        """Imports torch or pyopencl. The fault is in place inside the returned context."""
        return pkgutil.resolve_name(self.location)(model, self.site)


@dataclass(frozen=True)
class Fault:
    module: str
    summary: str
    source: str | None
    shows_as: tuple[Kind, ...]
    """The root cause must be the first of these kinds. The others must be found as well."""
    site: str | None = None
    """Where it first changes a value in `model`."""
    op: str | None = None
    """For a fault that no model meets: the probe that it changes."""
    device: str | None = None
    """`sim` or `opencl`, if it needs that."""
    dtypes: tuple[str, ...] = ("fp32", "fp16")
    """Those in which it changes a value."""
    model: Shape = _SMALL
    """What `selftest` plants it in."""
    place: str | None = None
    """A projection or an op, which `NAME:PLACE` replaces."""
    kernels: str | None = None
    half: str | None = None
    name: str = ""
    family: str = ""

    @property
    def library(self) -> str:
        """What it is planted in. It reaches every backend that runs on that."""
        return "pyopencl" if self.module == "kernels" else "torch"

    @property
    def needs_the_model(self) -> bool:
        """Whether it knows its place by a model's weights."""
        return self.name in ("projection-gain", "key-overflow", "skipped-rescale")

    @property
    def opencl_options(self) -> dict[str, Any]:
        """The fields of a candidate that the fault needs."""
        return {name: value for name, value in (("kernels", self.kernels), ("half", self.half)) if value}

    @property
    def plant(self) -> Plant:
        return Plant(
            f"harness.faults.{self.module}:{self.name.replace('-', '_')}",
            self.place,
        )


def _torch(number: int) -> str:
    return f"https://github.com/pytorch/pytorch/issues/{number}"


def _github(path: str) -> str:
    return f"https://github.com/{path}"


_WRONG: tuple[Kind, ...] = ("mismatch",)
_FAST: tuple[Kind, ...] = ("mismatch", "suspiciously_fast")
_NAN: tuple[Kind, ...] = ("non_finite",)
_TOKEN: tuple[Kind, ...] = ("invalid_token",)
_LACKS: tuple[Kind, ...] = ("unsupported_op",)
_FIRST_PRODUCT = "blocks.0.att.receptance"
_ONCE = ("fp32",)
"""For a fault in int64, which is probed along with the first dtype."""

# fmt: off
_FAMILIES = {
    "invalid-token": {
        "int64-min-token": Fault(
            "values", "argmax and multinomial return the lowest int64", _torch(99160), _TOKEN),
    },
    "wrong-selection": {
        "zero-probability-draw": Fault(
            "values", "90 draws in 20,000 pick a token of probability zero", _torch(192577), _TOKEN,
            op="multinomial"),
        "flattened-draws": Fault(
            "values", "multinomial draws by the square roots of its weights", None, _TOKEN, op="multinomial"),
        "topk-past-16": Fault(
            "values", "topk gives zeros after the 16th place", _torch(78915), _WRONG, op="topk"),
    },
    "layout-ignored": {
        "norm-ignores-offset": Fault(
            "values", "layer_norm reads from the start of its input's storage", _torch(131750), _WRONG,
            op="layer_norm"),
        "product-ignores-strides": Fault(
            "products", "A product reads strided weights as dense", _torch(161641), _WRONG, op="mm"),
        "cast-misplaces-offset": Fault(
            "transfers", "A casting copy to the host misreads a view's offset", _torch(194344), _WRONG,
            op="to the host with a cast", device="sim"),
        "state-ignores-head": Fault(
            "kernels", "RWKV-7's heads all address the first one's state",
            _github("BlinkDL/RWKV-LM/issues/241"), _WRONG, "blocks.0.att.state", device="opencl",
            model=_SMALL_7),
    },
    "bad-write": {
        "fill-overruns": Fault(
            "values", "Zeroing a view also zeroes the rest of its storage", _torch(114692), _WRONG,
            op="fill_"),
        "fp64-copy-writes-nothing": Fault(
            "transfers", "A copy to the host as fp64 leaves zeros", _torch(197715), _WRONG,
            op="to the host as fp64", device="sim"),
        "overlapping-shift": Fault(
            "values", "A token shift copies its first row into all the others", _torch(197829), _WRONG,
            "blocks.0.att.shift"),
        "unwritten-tail": Fault(
            "kernels", "Elementwise kernels leave their last partial block unwritten", None, _WRONG, "emb",
            device="opencl"),
    },
    "size-threshold": {
        "wide-product": Fault(
            "products", "A product over 32,768 wide is wrong past column 1,024", _torch(116769), _WRONG,
            "head", model=_WIDE),
        "large-table-zero-rows": Fault(
            "values", "A table of over 2^25 elements (2^31 in the report) gives zero rows", _torch(188756),
            _WRONG, "emb", model=_WIDE),
        "abs-through-fp32": Fault(
            "values", "abs rounds integers through fp32", _torch(190052), _WRONG, op="abs",
            dtypes=_ONCE),
        "repeat-as-int32": Fault(
            "values", "repeat_interleave silently casts int64 to int32", _torch(87219), _WRONG,
            op="repeat_interleave", dtypes=_ONCE),
    },
    "tail-tile": {
        "tail-spill": Fault(
            "products", "A row's last partial block spills into the next row", _torch(196681), _WRONG,
            "head"),
        "no-row-guard": Fault(
            "kernels", "A product writes rows past its last", _github("ggml-org/llama.cpp/pull/25640"),
            _WRONG, "head", device="opencl", kernels="cpu"),
        "no-tail-guard": Fault(
            "kernels", "Elementwise kernels have no bounds check", _github("ggml-org/llama.cpp/pull/25640"),
            _WRONG, "emb", device="opencl"),
        "dropped-tail": Fault(
            "kernels", "A product leaves the last partial block out of its sum", None, _WRONG,
            "blocks.0.att.w2", device="opencl", model=_SMALL_7),
        "softmax-short-sum": Fault(
            "values", "softmax leaves four terms out of its sum at odd widths from 513 to 1,023",
            _torch(143644), _WRONG, op="softmax"),
    },
    "precision-loss": {
        "projection-gain": Fault(
            "products", "One projection is 1% too large", None, _WRONG, "blocks.1.ffn.key",
            place="blocks.1.ffn.key"),
        "op-gain": Fault(
            "values", "Every result of one op is 1% too large: sigmoid, or OP in op-gain:OP", None, _WRONG,
            "blocks.0.att.receptance.sigmoid", place="sigmoid"),
        "tf32": Fault(
            "products", "fp32 products use TF32, though no flag allows it", _torch(53635), ("precision",),
            _FIRST_PRODUCT, dtypes=("fp32",)),
        "sums-in-16-bits": Fault(
            "products", "16-bit products keep their running sums in 16 bits", _torch(83863), ("precision",),
            _FIRST_PRODUCT, dtypes=("fp16",)),
    },
    "non-finite": {
        "key-overflow": Fault(
            "products", "One projection passes through fp16 at a scale that overflows",
            _github("BlinkDL/ChatRWKV/pull/155"), _NAN, "blocks.0.att.key", place="blocks.0.att.key"),
        "tanh-by-exp": Fault(
            "values", "tanh is a ratio of exponentials, so NaN above 44", _torch(172406), _NAN, op="tanh"),
        "fast-math-exp": Fault(
            "values", "exp gives NaN where it should overflow", _github("ggml-org/ggml/pull/1526"), _NAN,
            op="exp"),
        "eps-rounds-to-zero": Fault(
            "values", "normalize loses its eps in fp32, as it really does in fp16", _torch(32137), _NAN,
            op="normalize", dtypes=("fp32",)),
        "skipped-rescale": Fault(
            "products", "The residual stream is halved, but not the weights that add to it",
            _github("huggingface/transformers/issues/23848"), _WRONG, "blocks.6.att.output",
            dtypes=("fp16",), model=PRESETS["rwkv4-tiny"]),
    },
    "dtype-misread": {
        "norm-misreads-weights": Fault(
            "values", "layer_norm reads fp32 weights as its input's 16-bit dtype", _torch(190054), _WRONG,
            op="layer_norm with fp32 weights", dtypes=("fp16",)),
        "half-read-as-bfloat": Fault(
            "kernels", "A product's vector loads read fp16 bits as bf16", None, _WRONG, _FIRST_PRODUCT,
            device="opencl", dtypes=("fp16",), kernels="cpu"),
    },
    "history-dependent": {
        "first-call-untransposed": Fault(
            "products", "The first product of each shape skips a transpose", _torch(85224), _WRONG,
            _FIRST_PRODUCT),
        "cached-answers": Fault(
            "products", "A product is cached by its weights and shape, whatever its input", None, _WRONG,
            _FIRST_PRODUCT),
    },
    "race-or-barrier": {
        "late-upload": Fault(
            "transfers", "A non-blocking upload reads its source after that is freed", _torch(189690), _WRONG,
            op="to the device", device="sim"),
        "racing-product": Fault(
            "products", "One product in 100 is read when half done", None, _WRONG),
        "missing-barrier": Fault(
            "kernels", "Local memory is reused while it is still being read",
            _github("ggml-org/llama.cpp/pull/26434"), _WRONG, "blocks.0.ln0", device="opencl",
            kernels="gpu"),
        "skipped-reduction-level": Fault(
            "kernels", "A tree reduction stops one level short", _github("pocl/pocl/issues/1390"), _WRONG,
            "blocks.0.ln0", device="opencl", kernels="gpu"),
    },
    "masked-error": {
        "maximum-drops-nan": Fault(
            "values", "maximum ignores NaN", _torch(143976), _WRONG, op="maximum"),
        "embedding-accepts-bad-ids": Fault(
            "values", "An id beyond the vocabulary gives a zero row", _torch(144824), _WRONG, op="embedding"),
        "stale-buffers": Fault(
            "products", "Products hand back an earlier result of the same shape", _torch(193571), _WRONG,
            "blocks.0.att.key"),
    },
    "timing": {
        "fast-gibberish": Fault(
            "transfers", "Every token is embedded as token 0, and products are skipped",
            _github("BlinkDL/ChatRWKV/issues/5"), _FAST, "emb", device="sim", model=_WIDE),
        "skipped-work": Fault(
            "products", "Products do a sixteenth of their work", None, _FAST, _FIRST_PRODUCT, device="sim",
            model=_WIDE),
        "wrong-when-timed": Fault(
            "transfers", "Products are skipped once a timer has synchronised", None, _FAST, device="sim",
            model=_WIDE),
        "early-synchronize": Fault(
            "transfers", "synchronize returns at once", _torch(152199), ("suspiciously_fast",), device="sim",
            model=_WIDE),
        "cpu-fallback": Fault(
            "transfers", "cumsum falls back to the CPU",
            _github("computational-cell-analytics/micro-sam/pull/176"), _LACKS, op="cumsum", device="sim"),
        "hang": Fault(
            "failures", "The first one-token call never returns", _github("BlinkDL/ChatRWKV/issues/5"),
            ("timeout",)),
    },
    "crash": {
        "abort": Fault("failures", "The driver aborts at the first one-token call", None, ("crash",)),
        "out-of-memory": Fault("failures", "Memory runs out at the first one-token call", None, ("crash",)),
        "multinomial-aborts": Fault(
            "failures", "multinomial with replacement aborts from 32,768 tokens up", _torch(86279),
            ("crash",), op="multinomial"),
        "no-cumsum": Fault("failures", "The device lacks cumsum", _torch(77764), _LACKS),
        "no-int64-cumsum": Fault(
            "failures", "cumsum refuses int64", _torch(141786), _LACKS, op="cumsum", dtypes=_ONCE),
        "no-half-extension": Fault(
            "kernels", "Native half is built on a device without cl_khr_fp16",
            _github("tinygrad/tinygrad/issues/4206"), ("build_error",), device="opencl", dtypes=("fp16",),
            half="native"),
    },
}
# fmt: on

FAULTS = {
    name: replace(fault, name=name, family=family)
    for family, faults in _FAMILIES.items()
    for name, fault in faults.items()
}


def find_fault(text: str) -> Fault:
    name, _, site = text.partition(":")
    if name not in FAULTS:
        raise InputError(
            f"There is no fault {name!r}.{suggestion(name, FAULTS)} `crosscheck faults` lists them."
        )
    if site and not FAULTS[name].place:
        raise InputError(f"The fault {name} takes no site. Use --fault {name}.")
    return replace(FAULTS[name], place=site) if site else FAULTS[name]
