import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "tutorials"
TUTORIALS = sorted(set(FOLDER.glob("*.py")) - {FOLDER / "tensor_parallel_layer.py"})  # that one needs torchrun


@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_checks_its_own_result_and_leaves_no_file(path, tmp_path, request):
    (folder := tmp_path / "here").mkdir()
    smaller = ["distilbert/distilgpt2"] * path.stem.startswith(("gpt2", "generate"))
    if "torch" not in path.read_text():
        request.getfixturevalue("no_torch")
    done = subprocess.run([sys.executable, path, *smaller], cwd=folder, capture_output=True, text=True)
    if "OSError" in done.stderr and "huggingface.co" in done.stderr:
        pytest.skip("the model cannot be downloaded")
    assert done.returncode == 0, done.stderr
    assert "Relative error" in done.stdout
    assert not list(folder.iterdir())
