"""`reference` leaves `sys.modules` after each public call, so that a program can have its own.

When it was imported again, `check_model` no longer recognised a matmul. So it allowed for no TF32, and
failed a correct ResNet-18 on an H100.
"""

import subprocess
import sys

import pytest

PROGRAM = """
import gc, sys, types
import torch
import crosscheck

model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
assert crosscheck.check_model(model, x).verdict == "pass"
assert "reference" not in sys.modules
{between}
assert crosscheck.check_model(model, x).verdict == "pass"
used = {{id(x.ops) for name, x in sys.modules.items() if name.startswith("harness.")
    and getattr(vars(x).get("ops"), "__name__", "") == "reference.ops"}}
copies = [x for x in gc.get_objects() if type(x) is types.ModuleType and x.__name__ == "reference.ops"]
print(len(used), len(copies))
"""

DELEGATING_FINDER = """
class Finder:
    def find_spec(self, *args):
        return next(filter(None, (x.find_spec(*args) for x in sys.meta_path if x is not self)), None)

sys.meta_path.insert(0, Finder())
"""


@pytest.mark.parametrize("between", ["", DELEGATING_FINDER + "from reference.ops import linear"])
def test_all_of_the_harness_uses_one_copy_of_the_reference(between, tmp_path):
    program = [sys.executable, "-c", PROGRAM.format(between=between)]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "1"], done.stderr


@pytest.mark.slow
def test_check_model_leaves_a_programs_own_reference_alone(tmp_path):
    (tmp_path / "reference.py").write_text("MINE = True")
    text = "import reference" + PROGRAM.format(between="assert sys.modules['reference'].MINE")
    text = text.replace('assert "reference" not in sys.modules', "")
    done = subprocess.run([sys.executable, "-c", text], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "1"], done.stderr


@pytest.mark.slow
def test_a_program_may_import_its_own_reference_after_a_check(tmp_path):
    (tmp_path / "reference.py").write_text("MINE = True")
    text = PROGRAM.format(between="from reference import MINE")
    text = text.replace('assert "reference" not in sys.modules', "")
    done = subprocess.run([sys.executable, "-c", text], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "1"], done.stderr
