"""Checks each op that MLX runs, on its own inputs. Importing this package does not import MLX."""

from harness.mlx_ops.calls import FUSED, MlxCall, MlxTensor, MlxVerdict, Named, WrongOp, mapped, tensors_in
from harness.mlx_ops.patching import Invocation, intercepting
from harness.mlx_ops.recording import OpChecker
