import subprocess
import sys
from pathlib import Path

import pytest

TUTORIALS = sorted((Path(__file__).parents[1] / "tutorials").glob("*.py"))


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_checks_its_own_result_and_leaves_no_file(path, tmp_path):
    (folder := tmp_path / "here").mkdir()
    done = subprocess.run([sys.executable, path], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Relative error" in done.stdout
    assert not list(folder.iterdir())
