import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SKIPPED_TEST = "import pytest\ndef test_server(): pytest.skip('No server.')"
SKIPPED_FILE = "import pytest\npytest.skip('No library.', allow_module_level=True)"


@pytest.mark.parametrize("processes", ["0", "1"], ids=["alone", "xdist"])
@pytest.mark.parametrize(
    ("source", "exit_code"), [("", 0), (SKIPPED_TEST, 1), (SKIPPED_FILE, 1)], ids=["none", "test", "file"]
)
def test_a_skip_fails_the_run_where_skips_are_forbidden(tmp_path, processes, source, exit_code):
    shutil.copy(Path(__file__).parent.parent / "conftest.py", tmp_path)
    (tmp_path / "test_passing.py").write_text("def test_sum(): assert 1 + 1 == 2")
    (tmp_path / "test_other.py").write_text(source)
    settings = {"EARMARK_TEST_NO_SKIPS": "1", "PYTEST_ADDOPTS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-n", processes]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == exit_code and "1 passed" in done.stdout, done.stdout + done.stderr
    assert ("was skipped" in done.stdout) == bool(exit_code)
