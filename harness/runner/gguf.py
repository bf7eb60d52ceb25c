"""What a run in llama.cpp needs first: a GGUF file, and a prompt in that file's tokens."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from harness.backends import LLAMA_CPP_BACKEND, EnginePool
from harness.core import EngineFailure, RunOptions
from harness.workloads import GgufModel, GgufSource, ReadText, Workload, load_model
from reference import GROUP_NORM_EPS, Model
from reference.loading import why_not_gguf, write_gguf


def text_reader(options: RunOptions, pool: EnginePool | None) -> ReadText:
    def read_text(path: Path, text: str | None) -> tuple[list[int], dict[int, bytes]] | None:
        with contextlib.ExitStack() as stack, contextlib.suppress(EngineFailure):
            workers = pool or stack.enter_context(contextlib.closing(EnginePool(options.timeout, reuse=True)))
            with workers.worker(LLAMA_CPP_BACKEND.name) as worker:
                return worker.host().read_text(options.llama_cpp, path, text)
        return None

    return read_text


@contextlib.contextmanager
def as_gguf(workload: Workload, dtype: str) -> Iterator[GgufModel]:
    """An RWKV checkpoint is written to a temporary file."""
    if isinstance(workload.model, GgufModel):
        yield workload.model
        return
    if why := why_not_gguf(workload.model):
        raise EngineFailure.unsupported(f"cannot run this model: llama.cpp {why}. Use another engine.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            write_gguf(workload.model, path := Path(folder, "model.gguf"), dtype)
        except OSError as error:
            raise EngineFailure.unsupported(
                f"got no GGUF file: {error.strerror or error}. Free some space, or set another TMPDIR."
            ) from error
        model = load_model(GgufSource(path), 0)
        assert isinstance(model, GgufModel)
        yield model


def eps_note(model: Model) -> tuple[str, ...]:
    if model.group_norm_eps == GROUP_NORM_EPS:
        return ()
    return (
        f"This model's GroupNorm eps is {model.group_norm_eps:g}, but llama.cpp always uses "
        f"{GROUP_NORM_EPS:g}. The effect of that is counted in the cost of quantising.",
    )
