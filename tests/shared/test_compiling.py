import pytest

pytest.importorskip("numba")

KERNEL = """
from pathlib import Path
from _brillm_pic.compiling import cached_kernel
from limits import LIMIT
from .steps import STEP

@cached_kernel(depends_on=[Path("limits.py")])
def total():
    return LIMIT + STEP
"""
RUN = "from fast.kernel import total; print(total(), len(total.stats.cache_hits))"


def test_machine_code_is_reused_until_any_of_its_files_changes(python, tmp_path):
    (tmp_path / "fast").mkdir()
    (tmp_path / "fast" / "kernel.py").write_text(KERNEL)
    printed = []
    for limit, step in ((10, 1), (10, 1), (10, 22), (300, 22)):
        (tmp_path / "limits.py").write_text(f"LIMIT = {limit}")
        (tmp_path / "fast" / "steps.py").write_text(f"STEP = {step}")
        printed.append(python(RUN).strip())
    assert printed == ["11 0", "11 1", "32 0", "322 0"]
