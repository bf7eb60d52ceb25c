"""The torch engine. It shares no model code with the reference."""

from reference.loading.torch_import import import_torch

# Before any module here imports torch, so that a broken installation is explained.
import_torch()
