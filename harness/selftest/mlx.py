"""The models that the self-test plants MLX's faults in."""

from pathlib import Path

from harness.backends import EnginePool, Host
from harness.core import RunOptions
from harness.faults import Fault
from harness.workloads import MlxSource, Workload, make_workload

_GROUP_SIZE = 32


def _quantise(host: Host, original: Path, folder: Path, dtype: str, bits: int) -> None:
    """Runs in a worker. `mlx_lm.convert` takes these steps too, but it needs a tokenizer."""
    import mlx.core as mx
    from mlx_lm.utils import load_model, quantize_model, save_config, save_model

    model, config = load_model(original)
    model.set_dtype(getattr(mx, dtype.replace("fp", "float").replace("bf", "bfloat")))
    model, config = quantize_model(model, config, _GROUP_SIZE, bits)
    save_model(folder, model)
    save_config(config, folder / "config.json")


def workload_for(fault: Fault, dtype: str, options: RunOptions, pool: EnginePool, spare: Path) -> Workload:
    """A quantised model is saved in the folder `spare`."""
    workload = make_workload(fault.preset, None, options, use="mlx")
    if not fault.bits:
        return workload
    assert isinstance(workload.source, MlxSource)
    folder = spare / f"{fault.preset}-{fault.bits}bit"
    with pool.worker(fault.library, used_up=False) as worker:
        worker.call(_quantise, Path(workload.source.place), folder, dtype, fault.bits)
    return make_workload(str(folder), None, options, use="mlx")
