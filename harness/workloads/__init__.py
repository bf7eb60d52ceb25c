"""What is run: models, prompts and tokenizers."""

from harness.workloads.gguf_model import GgufModel, GgufSource
from harness.workloads.language_model import (
    LANGUAGE_PRESETS,
    BlockwiseModel,
    LanguageModel,
    LanguageSource,
    MlxModel,
    MlxSource,
    Weights,
    require_transformers,
)
from harness.workloads.port_names import common_path, is_for_text, names_in_gguf, names_in_mlx
from harness.workloads.prompts import read_prompt
from harness.workloads.sites import Outline, as_rows, outline
from harness.workloads.tokenizers import MOST_PADDING, Pieces
from harness.workloads.workload import (
    ModelSource,
    Original,
    ReadText,
    Use,
    Workload,
    as_run_in,
    find_model,
    load_model,
    looks_like_transformers,
    make_workload,
    names_gguf,
    with_random_prompt,
)
