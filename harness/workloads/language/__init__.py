"""Loads and runs a causal language model with transformers. Importing this imports both it and torch."""

from harness.workloads.language.blockwise import embedding_and_head, load_blockwise, with_weights
from harness.workloads.language.loading import (
    check_config,
    folder_of,
    in_dtype,
    load_language_model,
    load_module,
    load_tokenizer,
)
from harness.workloads.language.mlx import load_mlx_model
from harness.workloads.language.running import (
    Stream,
    cache_rows,
    cache_size,
    read_batch,
    read_tokens,
    recording_rows,
)
