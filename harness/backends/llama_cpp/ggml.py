"""Loads a build of llama.cpp, and runs single ggml nodes on its devices.

This file needs only NumPy, because every repro gets a copy. It reads no headers, which many builds lack:
it proves the layout of `ggml_tensor` on tensors that the build itself makes.
"""

import ctypes
import os
import sys
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

CPU = 0
"""In `ggml_backend_dev_type`."""
WEIGHTS, COMPUTE = 1, 2
"""In `ggml_backend_buffer_usage`."""
_FOLDERS = (
    "",
    "lib",
    "lib64",
    "bin",
    "build/bin",
    "build/bin/Release",
    "lib/*",
    "lib/*/llama",
    "Library/bin",
)
_FILES = ("libllama.so", "libllama.dylib", "*llama.dll", "libllama.so.*", "libllama.*.dylib")
_TYPES = {"p": c_void_p, "i": c_int, "l": c_int64, "z": c_size_t, "f": c_float, "b": c_bool, "s": c_char_p}


class UnreadableBuild(Exception):
    """The argument says why."""


class Tensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", ctypes.c_uint8 * 64),
        ("flags", c_int),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
    )


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


def find_library(folder: Path) -> Path | None:
    """`folder` is an install's prefix, a checkout that was built, or the folder that holds libllama."""
    patterns = (f"{inner}/{name}".lstrip("/") for inner in _FOLDERS for name in _FILES)
    return next(
        (path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()), None
    )


class Library:
    def __init__(self, path: Path) -> None:
        self.path, on_windows = path, sys.platform == "win32"
        if on_windows:  # A backend's own libraries are looked for there.
            os.environ["PATH"] = f"{path.parent}{os.pathsep}{os.environ.get('PATH', '')}"
        try:
            # Elsewhere, a library's handle also finds the functions of the libraries that it needs.
            others = [path.name.replace("llama", name) for name in ("ggml", "ggml-base") if on_windows]
            self._handles = [ctypes.CDLL(str(file)) for file in (path, *map(path.with_name, others))]
        except OSError as error:
            raise UnreadableBuild(f"it cannot be loaded ({error})") from error
        self._functions: dict[str, Any] = {}
        self.compute_flag = self._prove_tensor()
        """If the build has one, it skips the nodes of a graph that lack this flag."""

    def has(self, name: str) -> bool:
        return any(hasattr(handle, name) for handle in self._handles)

    def function(self, name: str, returns: Any, *takes: Any) -> Any:
        """A type is one of ctypes, or a letter of `_TYPES`."""
        if name not in self._functions:
            if not self.has(name):
                raise UnreadableBuild(f"it lacks the function {name}")
            function = next(getattr(handle, name) for handle in self._handles if hasattr(handle, name))
            function.restype, *function.argtypes = (_TYPES.get(kind, kind) for kind in (returns, *takes))
            self._functions[name] = function
        return self._functions[name]

    def __call__(self, signature: str, *args: Any) -> Any:
        """`signature` has the result's letter or "-", the name, and the arguments' letters: "i name pp"."""
        returns, name, *takes = signature.split()
        result = self.function(name, None if returns == "-" else returns, *"".join(takes))(*args)
        return result.decode(errors="replace") if isinstance(result, bytes) else result

    def new_context(self) -> int:
        """For the descriptions of tensors and graphs, without their data."""
        return self.function("ggml_init", "p", _InitParams)(_InitParams(1 << 22, None, True))

    def _prove_tensor(self) -> int:
        context = self.new_context()
        whole = self("p ggml_new_tensor_4d pillll", context, 1, 6, 5, 3, 2)
        part = self("p ggml_view_2d ppllzz", context, whole, 4, 3, 12, 24)
        gate = self("p ggml_soft_max_ext pppff", context, whole, None, 0.5, 0.0)
        self("p ggml_set_name ps", part, b"part")
        a, b, c = map(Tensor.from_address, (whole, part, gate))
        seen = (
            a.type,
            *a.ne,
            *a.nb,
            b.name,
            b.view_src,
            b.view_offs,
            c.src[0],
            c.src[1],
            bytes(c.op_params)[:4],
        )
        expected = (1, 6, 5, 3, 2, 2, 12, 60, 180, b"part", whole, 24, whole, None, np.float32(0.5).tobytes())
        if seen != expected or self("s ggml_op_name i", c.op) != "SOFT_MAX":
            raise UnreadableBuild("its ggml_tensor has a layout that Crosscheck does not know")
        flags = c.flags
        self("- ggml_build_forward_expand pp", self("p ggml_new_graph p", context), gate)
        flag = c.flags ^ flags
        self("- ggml_free p", context)
        return flag

    def devices(self) -> list[int]:
        """A build may keep its backends in libraries of their own, beside it or beside its programs."""
        for folder in (self.path.parent, self.path.parents[1] / "bin", None):
            if not self("z ggml_backend_dev_count"):
                self("- ggml_backend_load_all_from_path s", folder and os.fsencode(folder))
        return [self("p ggml_backend_dev_get z", n) for n in range(self("z ggml_backend_dev_count"))]

    def read(self, address: int) -> Any:
        """A tensor's bytes, from its first to its last."""
        data = np.empty(self("z ggml_nbytes p", address), np.uint8)
        self("- ggml_backend_tensor_get ppzz", address, data.ctypes.data, 0, data.size)
        return data

    def dequantised(self, type_name: str, data: Any) -> Any:
        """The values in the bytes of a quantised tensor."""
        kind = self.number_of("type", type_name)
        values = np.empty(
            data.size // self("z ggml_type_size i", kind) * self("l ggml_blck_size i", kind), "f"
        )
        self(f"- dequantize_row_{type_name.lower()} ppl", data.ctypes.data, values.ctypes.data, values.size)
        return values

    def number_of(self, kind: str, name: str) -> int:
        """Of an `op` or a `type`. The numbers of ops change between builds."""
        # ggml does not check that an op's number exists. But every op has a function of its name.
        for number in range(256) if kind != "op" or self.has(f"ggml_{name.lower()}") else ():
            if (self(f"s ggml_{kind}_name i", number) or "").upper() == name:
                return number
        raise LookupError(f"This build has no {kind} {name}.")


class Operand(NamedTuple):
    type: str
    ne: Sequence[int]
    nb: Sequence[int]
    data: Any = None
    """Its bytes, in a NumPy array. None stands for zeros."""
    buffer: str = ""
    """The name of a buffer type, for weights that the CPU keeps in a layout of its own."""


class SingleNodes:
    """`copies` of one node, each with operands of its own. It must be closed, or Metal aborts at exit."""

    def __init__(
        self,
        ggml: Library,
        device_name: str,
        op: str,
        params: bytes,
        sources: Sequence[Operand | None],
        result: Operand,
        copies: int = 1,
    ) -> None:
        self._ggml, self._backend, self._buffers = ggml, None, list[int]()
        by_name = {ggml("s ggml_backend_dev_name p", device): device for device in ggml.devices()}
        if device_name not in by_name:
            raise LookupError(f"This build has no device {device_name}, only {', '.join(by_name)}.")
        device = by_name[device_name]
        self._contexts: dict[str, int] = {"": ggml.new_context()}
        self._operands: dict[int, Operand] = {}
        self._graph = ggml("p ggml_new_graph p", self._contexts[""])
        self._results = [self._node(op, params, sources, result) for _ in range(copies)]

        extra = self._extra_buffer_types(device)
        usual = ggml("p ggml_backend_dev_buffer_type p", device)
        self._buffers = [
            ggml("p ggml_backend_alloc_ctx_tensors_from_buft pp", context, extra.get(name, usual))
            for name, context in self._contexts.items()
        ]
        if not all(self._buffers):
            self.close()
            raise MemoryError(f"{device_name} has no room for this node.")
        for address, operand in self._operands.items():
            size = ggml("z ggml_nbytes p", address)
            data = (
                np.zeros(size, np.uint8)
                if operand.data is None
                else np.ascontiguousarray(operand.data[:size])
            )
            ggml("- ggml_backend_tensor_set ppzz", address, data.ctypes.data, 0, size)

        # llama.cpp offers the CPU's nodes to BLAS first.
        takers = [device]
        if device_name == "CPU" and "BLAS" in by_name and not extra.keys() & self._contexts.keys():
            takers.insert(0, by_name["BLAS"])
        able = [
            taker for taker in takers if ggml("b ggml_backend_dev_supports_op pp", taker, self._results[0])
        ]
        if not able:
            self.close()
            raise LookupError(f"{device_name} does not support this node.")
        self._taker, self._backend = able[0], ggml("p ggml_backend_dev_init ps", able[0], None)

    def _node(self, op: str, params: bytes, sources: Sequence[Operand | None], result: Operand) -> int:
        node = Tensor.from_address(address := self._tensor(result))
        node.op, node.op_params[:] = self._ggml.number_of("op", op), params.ljust(64, b"\0")
        for number, source in enumerate(sources):
            node.src[number] = source and self._tensor(source)
        if op == "CPY":  # Its second source is its destination.
            node.src[1] = address
        self._ggml("- ggml_build_forward_expand pp", self._graph, address)
        return address

    def _tensor(self, operand: Operand) -> int:
        ggml = self._ggml
        if operand.buffer not in self._contexts:
            self._contexts[operand.buffer] = ggml.new_context()
        kind = ggml.number_of("type", operand.type)
        address = ggml("p ggml_new_tensor_4d pillll", self._contexts[operand.buffer], kind, *operand.ne)
        Tensor.from_address(address).nb[:] = operand.nb
        self._operands[address] = operand
        return address

    def _extension(self, device: int, name: str, *types: Any) -> Any:
        registry = self._ggml("p ggml_backend_dev_backend_reg p", device)
        address = self._ggml("p ggml_backend_reg_get_proc_address ps", registry, name.encode())
        return address and ctypes.CFUNCTYPE(*types)(address)

    def _extra_buffer_types(self, device: int) -> dict[str, int]:
        lister = self._extension(
            device, "ggml_backend_dev_get_extra_bufts", ctypes.POINTER(c_void_p), c_void_p
        )
        listed, found = lister and lister(device), list[int]()
        while listed and listed[len(found)]:
            found.append(listed[len(found)])
        return {self._ggml("s ggml_backend_buft_name p", kind): kind for kind in found}

    def compute(self, threads: int) -> None:
        if setter := self._extension(self._taker, "ggml_backend_set_n_threads", None, c_void_p, c_int):
            setter(self._backend, threads)
        if status := self._ggml("i ggml_backend_graph_compute pp", self._backend, self._graph):
            raise RuntimeError(f"ggml_backend_graph_compute returned {status}.")

    def result(self) -> Any:
        """The bytes of the last copy's."""
        return self._ggml.read(self._results[-1])

    def close(self) -> None:
        self._ggml("- ggml_backend_free p", self._backend)  # ggml's functions that free accept NULL.
        for buffer, context in zip(self._buffers, self._contexts.values(), strict=True):
            self._ggml("- ggml_backend_buffer_free p", buffer)
            self._ggml("- ggml_free p", context)
