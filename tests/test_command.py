"""The tvm-dsm command, and the page that it can write."""

import json
import sys
import tomllib
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import programs
import pytest
import scipy.io
import scipy.sparse
from tvm import te
from tvm.s_tir import meta_schedule as ms

import tvm_dsm
from tvm_dsm.cli import doctor, main


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tvm-dsm", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            main()
        printed = capsys.readouterr()
        return end.value.code, json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


@pytest.fixture
def matrix(tmp_path):
    a = scipy.sparse.random_array((200, 150), density=0.05, rng=0)
    scipy.io.mmwrite(path := tmp_path / "a b.mtx", a)
    return path, a


@pytest.mark.parametrize(
    ("words", "params"),
    [
        (["any", 32, 64, "--linear", "--activation", "gelu_tanh"], "X W Y"),
        ([4, 32, 64, "--weights", "int4", "--experts", 3], "X Chosen Share W1 W1_scales W2 W2_scales Y"),
    ],
)
def test_the_forms_of_a_chain(command, words, params, tmp_path):
    assert command("chain", *words, "--target", "llvm", "--export", tmp_path / "k.so")[0] == 0
    assert [each.name for each in tvm_dsm.load(tmp_path / "k.so").params] == params.split()
    assert command("chain", *words, "--compare")[0] == 2


def test_a_sparse_product_is_tuned_compared_exported_and_reported(command, matrix, tmp_path):
    pytest.importorskip("torch")
    (path, a), outputs = matrix, ["--export", tmp_path / "k.so", "--report", tmp_path / "k.html"]
    code, facts = command("sparse", path, "--width", 8, "--trials", 2, "--compare", "--json", *outputs)
    assert (code, facts["trials"], facts["measured"]) == (0, 2, True)
    assert facts["comparison"]["ratio"] > 0
    b = np.ones((150, 8), np.float32)
    np.testing.assert_allclose(tvm_dsm.load(tmp_path / "k.so")(b), a @ b, rtol=1e-5)
    assert (tmp_path / "k.html").read_text().count("<circle") == 2


def test_records_of_several_folders_merge_once_and_stock_meta_schedule_reads_them(command, matrix, tmp_path):
    command("sparse", matrix[0], "--trials", 2)
    command("sparse", matrix[0], "--trials", 3, "--width", 4, "--work-dir", tmp_path / "other")
    assert command("records", "export", both := tmp_path / "both", "--json") == (0, {"added": 2})
    for added in (3, 0):
        assert command("records", "merge", both, tmp_path / "other", both, "--json") == (0, {"added": added})
    assert [each["trials"] for each in command("records", "list", both, "--json")[1]] == [2, 3]
    assert len(ms.database.JSONDatabase(work_dir=str(both)).get_all_tuning_records()) == 5
    assert command("sparse", matrix[0], "--trials", 0, "--width", 4, "--work-dir", both, "--json")[1]["trials"] == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["chain", 0, 8, 8], "tokens must be"),
        (["chain", 8, 8, 8, "--dtype", "half"], "dtype must be"),
        (["chain", 8, 8, 8, "--target", "tpu"], "target"),
        (["chain", 8, 8], "Missing"),
        (["sparse", "nowhere.mtx"], "nowhere.mtx"),
        (["sparse", "a.txt", "--weight", "w", "--no-weight"], "Pass one"),
        (["sparse", "a.txt", "--columns", "one"], "--columns SOURCE,TARGET"),
        (["sparse", "a.txt", "--shape", "3x4"], "--shape ROWS,COLUMNS"),
        (["records", "list", "nowhere"], "holds no records"),
    ],
)
def test_a_mistake_is_one_message_and_exit_code_2(command, words, message):
    code, printed = command(*words)
    assert code == 2
    assert message in printed
    assert "Traceback" not in printed


@pytest.mark.parametrize(
    "words",
    [
        ["--export", "s.so", "--standalone", "--json"],
        ["--export", "--compare"],
        ["--report", "-"],
        ["--work-dir=--sddmm"],
        ["--weight", "--renumber"],
    ],
)
def test_an_option_is_not_taken_for_the_value_of_another(command, matrix, words, tmp_path, monkeypatch):
    (folder := tmp_path / "empty").mkdir()
    monkeypatch.chdir(folder)
    code, printed = command("sparse", matrix[0], "--trials", 0, *words)
    assert code == 2
    assert "looks like an option" in str(printed)
    assert not list(folder.iterdir())


def test_a_refused_file_names_the_options_that_read_it(command, tmp_path):
    (path := tmp_path / "base=1.csv").write_text("day,user,film,stars\n9,ann,up,4\n8,bob,it,5\n7,bob,up,3\n7,bob,x,1\n")
    options = []
    for advice, more in [
        ("--columns SOURCE,TARGET and --weight COLUMN", ["--columns", "user,2", "--weight", "stars"]),
        ("Pass --renumber if", ["--renumber"]),
        ("--shape square for one, or --shape rectangular", ["--shape", "rectangular"]),
    ]:
        code, printed = command("sparse", path, *options)
        assert (code, advice in printed, str(path) in printed) == (2, True, True), printed
        options += more
    assert command("sparse", path, *options, "--trials", 0, "--export", tmp_path / "k.so")[0] == 0
    assert tvm_dsm.load(tmp_path / "k.so")(np.float32([1, 10, 100])).tolist() == [40, 135]


def test_the_doctor_names_a_wrong_tvm_ffi_and_its_remedy(command, monkeypatch):
    declared = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["dependencies"]
    assert set(doctor.PINS) <= set(declared)
    assert command("doctor")[0] == 0
    monkeypatch.setattr(doctor, "_version", lambda name: "0.1.16" if name.endswith("ffi") else "0.27.0.post1")
    monkeypatch.setattr(doctor, "_tried", lambda code: (True, "works"))
    code, findings = command("doctor", "--json")
    (broken,) = [each for each in findings if each["state"] == "broken"]
    assert (code, broken["name"]) == (1, "apache-tvm-ffi")
    assert "<0.1.15" in broken["remedy"]


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.names.add(tag)

    def handle_data(self, data):
        self.text += data


def test_a_users_names_stay_text_in_the_page(tmp_path):
    name = "<script>alert(1)</script>"
    x, w = te.placeholder((64, 64), "float16", name), te.placeholder((64, 64), "float16", "W")
    tvm_dsm.tune(programs.module(x, w, programs.product(x, w, "Y")), programs.HOPPER, max_trials=0).report(
        tmp_path / "p"
    )
    page = Tags((tmp_path / "p").read_text())
    assert "script" not in page.names
    assert all(part in page.text for part in (name, "unfused", "floor", "cluster"))
