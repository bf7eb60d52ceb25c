"""Copies a GGUF file with some weights in a wider type. ggml then rounds their activations less."""

from collections.abc import Mapping
from pathlib import Path

from reference.loading import read_gguf


def write_widened(source: Path, target: Path, types: Mapping[str, str]) -> None:
    """`types` gives F16 or F32, by the name of the weight. A split model becomes one file."""
    import gguf

    file = read_gguf(source)
    writer = gguf.GGUFWriter(target, file.architecture)
    for name, field in gguf.GGUFReader(file.path).fields.items():
        if not name.startswith(("GGUF.", "split.", "general.architecture", "general.alignment")):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, x in file.tensors.items():
        kind = gguf.GGMLQuantizationType[types.get(name, x.type)]
        data = gguf.quantize(x.read(), kind) if name in types else x.data.reshape(*x.shape[:-1], -1)
        writer.add_tensor(name, data, raw_dtype=kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
