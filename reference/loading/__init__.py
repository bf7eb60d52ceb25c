"""Turns a preset's name, a file, a folder or a hub id into a `Model`."""

from reference.loading.assembly import assemble
from reference.loading.config import is_rwkv, read_config
from reference.loading.folders import CONFIG, STANDARD_WEIGHTS, read_json, weights_in
from reference.loading.gguf_files import GgufFile, GgufTensor, block_of, dequantise, is_gguf, read_gguf
from reference.loading.gguf_rwkv import (
    GGUF_TYPES,
    is_rwkv_gguf,
    rescale_every,
    rwkv_from_gguf,
    why_not_gguf,
    write_gguf,
)
from reference.loading.hub import TOKENIZER_FILES, fetch_release
from reference.loading.layouts import from_fla_name
from reference.loading.mlx_files import MlxQuantised, dequantise_mlx, is_mlx_folder, read_mlx
from reference.loading.presets import PRESETS, Shape, make_tensors
from reference.loading.refusals import SIGNATURE_BYTES, failed_download
from reference.loading.sources import is_preset, locate
from reference.loading.torch_import import import_torch, release
