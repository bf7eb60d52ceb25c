"""A forward pass as a list of launches. It is built once for a stream and a length, and then replayed."""

from dataclasses import dataclass, field

from harness.backends.opencl.memory import Buffer
from harness.backends.opencl.program import Argument, Launch, Program
from harness.backends.opencl.weights import DeviceWeights
from harness.core import FP32
from harness.numerics import Arithmetic, within_block
from reference import Model

LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True)
class SiteLaunches:
    outputs: dict[str, Buffer]
    """By site."""
    launches: list[Launch]
    updates: dict[str, Buffer] = field(default_factory=dict)
    """The parts of the stream's state that it changes, by site."""


@dataclass
class LaunchPlan:
    """Each method adds the step for one site of the current block, and returns the buffer for its result.

    A traced plan has a buffer for every site. In an untraced one, all blocks share one set of buffers.
    """

    program: Program
    model: Model
    arithmetic: Arithmetic
    weights: DeviceWeights
    positions: int
    traced: bool

    def __post_init__(self) -> None:
        self.head_size = self.model.sizes.get("head", 1)
        self.tokens = Buffer(self.program.queue, self.positions, 1, FP32)
        self.steps: list[SiteLaunches] = []
        self.launches: list[Launch] = []
        """What an untraced call runs: the launches of all steps, of which some may be joined."""
        self.block = ""
        self.first_value: Buffer | None = None
        """RWKV-7 mixes the first layer's value into every later layer's."""
        self._buffers: dict[str, Buffer] = {}

    def has(self, tensor: str) -> bool:
        return self.block + tensor in self.weights

    def weight(self, tensor: str) -> Buffer:
        return self.weights[self.block + tensor][0]

    def _output(self, site: str, width: int) -> Buffer:
        site = self.block + site
        key = site if self.traced or site == "blocks.0.att.value" else within_block(site)
        if key not in self._buffers:
            stored = self.arithmetic.site_format(site)
            self._buffers[key] = Buffer(self.program.queue, self.positions, width, stored)
        return self._buffers[key]

    def _add(self, site: str, y: Buffer, *launches: Launch) -> Buffer:
        self.steps.append(SiteLaunches({self.block + site: y}, list(launches)))
        return y

    def elementwise(self, site: str, kernel: str, x: Buffer, *more: Argument) -> Buffer:
        y = self._output(site, x.width)
        return self._add(site, y, self.program.for_elements(kernel, x.width, y.rows, y, x.width, x, *more))

    def add(self, site: str, a: Buffer, b: Buffer) -> Buffer:
        """Here and in `multiply`, `a` may be a weight."""
        return self.elementwise(site, "add", a, stride(a), b)

    def multiply(self, site: str, a: Buffer, b: Buffer) -> Buffer:
        return self.elementwise(site, "multiply", a, stride(a), b)

    def blend(self, site: str, start: Buffer, end: Buffer, amount: Buffer | None = None) -> Buffer:
        amount = amount or self.weight(site)
        return self.elementwise(site, "blend", start, end, amount, stride(amount))

    def by_group(self, site: str, kernel: str, width: int, size: int, x: Buffer, *more: Argument) -> Buffer:
        y = self._output(site, width)
        groups = self.positions * x.width // size
        return self._add(site, y, self.program.for_groups(kernel, groups, y, x.width, size, x, *more))

    def norm(self, site: str, x: Buffer, size: int | None = None, eps: float = LAYER_NORM_EPS) -> Buffer:
        weight, bias = self.weight(f"{site}.weight"), self.weight(f"{site}.bias")
        wide = x.stored != self.arithmetic.dtype
        return self.by_group(site, "norm", x.width, size or x.width, x, weight, bias, float(eps), wide)

    def linear(self, site: str, x: Buffer, start: int = 0) -> Buffer:
        """Multiplies x's columns, from `start` on, by the weight matrix with the site's name."""
        parts = self.weights.get(self.block + site) or self.weights[f"{self.block}{site}.weight"]
        y = self._output(site, sum(part.rows for part in parts))
        launches = []
        for number, w in enumerate(parts):
            layout = (w.width, w.rows, number * parts[0].rows, y.width, start, x.width, y.rows)
            launches.append(self.program.for_matmul(w.rows, y.rows, y, x, w, *layout))
        return self._add(site, y, *launches)

    def embed(self) -> Buffer:
        parts = self.weights["emb.weight"]
        y = self._output("emb", self.model.width)
        launches = []
        for number, w in enumerate(parts):
            arguments = (y, y.width, self.tokens, w, number * parts[0].rows, w.rows)
            launches.append(self.program.for_elements("embed", y.width, y.rows, *arguments))
        return self._add("emb", y, *launches)

    def shift(self, site: str, x: Buffer, carried: Buffer) -> Buffer:
        y = self._output(site, x.width)
        launch = self.program.for_elements("shift", x.width, 1, y, x.width, x, carried, self.positions)
        self.steps.append(SiteLaunches({self.block + site: y}, [launch], {self.block + site: carried}))
        return y

    def scan(self, kernel: str, state: Buffer, *inputs: Argument) -> Buffer:
        """Adds the recurrence, which computes the sites `att.state` and `att.wkv`."""
        y = self._output("att.wkv", self.model.sizes["att"])
        history = self._output("att.state", state.width) if self.traced else state
        arguments = (y, state, history, self.traced, y.width, y.rows, *inputs)
        launch = self.program.for_elements(kernel, y.width, 1, *arguments)
        site = f"{self.block}att.state"
        self.steps.append(SiteLaunches({site: history, f"{self.block}att.wkv": y}, [launch], {site: state}))
        return y


def stride(operand: Buffer) -> int:
    """0 for an operand with one row, which is then used at every position."""
    return operand.width if operand.rows > 1 else 0
