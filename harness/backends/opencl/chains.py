"""Joins a decode call's launches, since for one token a launch can cost more than its work.

Kernels are joined by a new kernel that calls each in turn. That needs no barrier where each work-item reads
only its own element of what the earlier ones wrote, or none of it.
"""

import re
import zlib
from collections.abc import Sequence

from harness.backends.opencl.memory import Buffer
from harness.backends.opencl.program import Launch, Program

_OWN_ELEMENT = re.compile(
    r"shift|blend|add|add_wide|multiply|halve|sigmoid|silu|hyperbolic_tangent|squared_relu|exponential"
    r"|decay5|decay7|replacement_key|add_bonus|wkv4"
)
"""`add_bonus` also reads a head's weight, but no kernel of this kind writes that."""

_MOST_ARGUMENTS = 96
"""Every device takes 1,024 bytes of them."""


def chained(program: Program, launches: Sequence[Launch]) -> list[Launch]:
    chains = _chains(launches, joins_products=program.shape == "cpu")
    program.extend({_name(chain): _source(chain) for chain in chains if len(chain) > 1})
    return [program.all_of(_name(chain), chain) for chain in chains]


def _name(chain: Sequence[Launch]) -> str:
    return f"chain_{zlib.crc32(' '.join(each.kernel.function_name for each in chain).encode()):x}"


def _chains(launches: Sequence[Launch], joins_products: bool) -> list[list[Launch]]:
    """Puts each launch in the earliest chain of its kind that its buffers allow. It writes its first one."""
    chains: list[list[Launch]] = []
    kinds: list[str | None] = []
    written: dict[Buffer, int] = {}
    used: dict[Buffer, int] = {}
    for launch in launches:
        name = launch.kernel.function_name
        kind = "element" if _OWN_ELEMENT.fullmatch(name) else None
        if name == "product" and joins_products:  # The GPU's has local memory, which a called kernel may not.
            kind = name
        output, *inputs = (each for each in launch.given if isinstance(each, Buffer))
        after = max(used.get(output, -1), *(written.get(each, -1) for each in inputs))
        places = range(max(0, after + (kind != "element")), len(chains)) if kind else ()
        fitting = (
            place
            for place in places
            if kinds[place] == kind
            and sum(len(each.given) for each in (*chains[place], launch)) <= _MOST_ARGUMENTS
        )
        if (place := next(fitting, len(chains))) == len(chains):
            chains.append([])
            kinds.append(kind)
        chains[place].append(launch)
        written[output] = place
        used.update({each: max(place, used.get(each, 0)) for each in (output, *inputs)})
    return chains


def _source(chain: Sequence[Launch]) -> str:
    types = {Buffer: "__global void *", bool: "int ", int: "int ", float: "float "}
    parameters: list[str] = []
    calls = []
    for launch in chain:
        own = [f"a{len(parameters) + number}" for number in range(len(launch.given))]
        parameters += [types[type(value)] + each for value, each in zip(launch.given, own, strict=True)]
        calls.append(f"{launch.kernel.function_name}({', '.join(own)});")
    return f"__kernel void {_name(chain)}({', '.join(parameters)}) {{ {' '.join(calls)} }}"
