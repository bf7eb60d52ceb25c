"""Joins a decode call's launches, since for one token a launch can cost more than its work.

A chain is a new kernel that calls several kernels in turn. It needs no barrier if each work-item reads only
its own element of what the earlier kernels wrote, or reads none of their output.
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
"""OpenCL guarantees only 1,024 bytes of kernel arguments."""


def chained(program: Program, launches: Sequence[Launch]) -> list[Launch]:
    chains = _chains(launches, joins_matmuls=program.shape == "cpu")
    program.extend({_name(chain): _source(chain) for chain in chains if len(chain) > 1})
    return [program.for_chain(_name(chain), chain) for chain in chains]


def _name(chain: Sequence[Launch]) -> str:
    return f"chain_{zlib.crc32(' '.join(launch.name for launch in chain).encode()):x}"


def _chains(launches: Sequence[Launch], joins_matmuls: bool) -> list[list[Launch]]:
    """Puts each launch in the earliest chain of its kind that its buffer dependencies allow."""
    chains: list[list[Launch]] = []
    kinds: list[str | None] = []
    written: dict[Buffer, int] = {}
    used: dict[Buffer, int] = {}
    for launch in launches:
        kind = "element" if _OWN_ELEMENT.fullmatch(launch.name) else None
        # The GPU matmul declares local memory, which is not allowed in a called kernel.
        if launch.name == "product" and joins_matmuls:
            kind = "matmul"
        output, *inputs = launch.buffers
        dependency = max(used.get(output, -1), *(written.get(buffer, -1) for buffer in inputs))
        earliest = max(0, dependency) if kind == "element" else dependency + 1
        for place in range(earliest, len(chains)) if kind else ():
            arguments = sum(len(member.arguments) for member in (*chains[place], launch))
            if kinds[place] == kind and arguments <= _MOST_ARGUMENTS:
                break
        else:
            place = len(chains)
            chains.append([])
            kinds.append(kind)
        chains[place].append(launch)
        written[output] = place
        used.update({buffer: max(place, used.get(buffer, 0)) for buffer in launch.buffers})
    return chains


def _source(chain: Sequence[Launch]) -> str:
    types = {Buffer: "__global void *", bool: "int ", int: "int ", float: "float "}
    parameters: list[str] = []
    calls = []
    for launch in chain:
        names = [f"a{len(parameters) + number}" for number in range(len(launch.arguments))]
        parameters += [types[type(value)] + name for value, name in zip(launch.arguments, names, strict=True)]
        calls.append(f"{launch.name}({', '.join(names)});")
    return f"__kernel void {_name(chain)}({', '.join(parameters)}) {{ {' '.join(calls)} }}"
