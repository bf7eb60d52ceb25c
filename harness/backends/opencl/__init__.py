"""RWKV in OpenCL kernels of our own. Importing this package checks that pyopencl can be used."""

import os
import warnings

from reference.errors import InputError

# pyopencl's own caches need a writable home folder, and hide the build log. Drivers keep their own.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

try:
    import pyopencl
except ImportError as error:
    _cause = "is not installed" if error.name == "pyopencl" else f"cannot be imported ({error})"
    raise InputError(
        f"OpenCL needs pyopencl, which {_cause}. Install it: pip install pyopencl. "
        "On x86-64 Linux, pip install 'pyopencl[pocl]' brings a CPU driver too."
    ) from error

# Some drivers log every build that succeeds.
warnings.simplefilter("ignore", pyopencl.CompilerWarning)
