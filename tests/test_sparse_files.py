import bz2
import codecs
import csv
import gzip
import io
import itertools
import lzma
import re
import tarfile
import time
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from scipy import sparse

from tvm_dsm.errors import FormatError
from tvm_dsm.sparse.files import faults, load

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"
MM = "%%MatrixMarket matrix coordinate real general\n"
EDGES = [[0, 1.5, 0], [0, 0, -2], [4, 0, 0]]
PATH = [[0, 1, 0], [1, 0, 1], [0, 1, 0]]
WEIGHTED_PATH = [[0, 5, 0], [5, 0, 7], [0, 7, 0]]


def index(folder):
    path = DATA / folder / "INDEX.csv"
    if not path.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason="needs the sample data"))]
    return [pytest.param(row, id=next(iter(row.values()))) for row in csv.DictReader(path.read_text().splitlines())]


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def market(words, body):
    return f"%%MatrixMarket {words}\n{body}"


def boeing(kind, formats, body, right_hand_sides=0):
    return f"A title\n 3 1 1 1 {right_hand_sides}\n{kind}\n{formats}\n{body}"


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def npz(**changes):
    arrays = {"format": "csr", "shape": [2, 2], "data": [1.0, 2.0], "indices": [0, 1], "indptr": [0, 1, 2]}
    return saved(np.savez, **arrays | changes)


def matrix_of(shape, entries):
    matrix = np.zeros(shape)
    for position, value in entries.items():
        matrix[position] = value
    return matrix.tolist()


def tar(members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file.getvalue()


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return file.getvalue()


def mat73(variables, change=lambda file: None):
    """As MATLAB's `save -v7.3` lays them out."""

    def stored(values):
        return np.rec.fromarrays([values.real, values.imag], names="real,imag") if np.iscomplexobj(values) else values

    def add(parent, name, value):
        if isinstance(value, np.ndarray):
            node = parent.create_dataset(name, data=stored(value.T), compression="gzip")
        elif isinstance(value, dict):
            node = parent.create_group(name)
            for field in value:
                add(node, field, value[field])
        else:
            node = parent.create_group(name)
            node.attrs["MATLAB_sparse"], node["jc"] = np.uint64(value.shape[0]), value.indptr.astype(np.uint64)
            if value.nnz:
                node["ir"], node["data"] = value.indices.astype(np.uint64), stored(value.data)
        node.attrs["MATLAB_class"] = np.bytes_("struct" if isinstance(value, dict) else "double")

    with h5py.File(stream := io.BytesIO(), "w", userblock_size=512) as file:
        for name in variables:
            add(file, name, variables[name])
        change(file)
    return b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + stream.getvalue()[128:]


def random_matrix(seed):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(7, 7)) * 10.0 ** rng.integers(-9, 9, (7, 7)) * (rng.random((7, 7)) < 0.4)


@pytest.mark.parametrize("row", index("formats"))
def test_samples_give_the_answers_in_their_index(row):
    matrix = load(DATA / "formats" / row["file"])
    scale = float(row["sum_of_abs"])
    assert isinstance(matrix, sparse.csr_array if matrix.ndim == 2 else sparse.coo_array)
    assert matrix.has_canonical_format
    assert "x".join(map(str, matrix.shape)) == row["shape"]
    assert np.count_nonzero(matrix.data) == int(row["nonzero_entries"])
    assert abs(matrix.data.sum() - complex(row["sum_of_values"])) <= 1e-12 * scale
    assert np.abs(matrix.data).sum() == pytest.approx(scale, rel=1e-12)


@pytest.mark.parametrize("row", index("matrices"))
def test_sample_archives_have_the_sizes_in_their_index(row):
    matrix = load(DATA / "matrices" / f"{row['name']}.npz")
    assert (*matrix.shape, matrix.nnz) == (int(row["rows"]), int(row["cols"]), int(row["nnz"]))


READABLE = [
    ("a.mtx", MM + "% note\n\n2 2 2\n1 2 +1D1\n% note\n\n2.0 1 -inf", [[0, 10], [-np.inf, 0]]),
    ("a.txt", market("vector coordinate real general", "3 1\n2 5\n"), [[0], [5], [0]]),
    ("a.mtx", market("vector array integer general", "2\n7\n0\n"), [[7], [0]]),
    ("a.mtx", market("matrix coordinate pattern symmetric", "2 2 1\n1 2\n"), [[0, 1], [1, 0]]),
    ("a.mtx", market("matrix coordinate integer general", f"1 1 1\n1 1 {2**62 + 1}\n"), [[2**62 + 1]]),
    ("a.rua", boeing("RUA 2 2 2 0", "(3I1) (2I1) (2E8.1)", "123\n21\n-1.0D+01-2.0-100\n"), [[0, -2e-100], [-10, 0]]),
    ("a.rua", boeing("RUA 1 2 2 0", "(3I2) (2I2) (1P,2E8.1)", " 1 2 3\n 1 1\n    15.0 1.5E 01\n"), [[1.5, 15]]),
    ("a.dat", boeing("cha 2 2 1 0", "(3I2) (1I2) (2F4.1)", " 1 2 2\n 2\n 1.0 2.0\n"), [[0, 1 - 2j], [1 + 2j, 0]]),
    ("a.rb", boeing("iza 2 2 1 0", "(3I2) (1I2) (1I2)", " 1 2 2\n 2\n 3\n"), [[0, -3], [3, 0]]),
    ("a.psa", boeing("PSA 2 2 1 0", "(3I2) (1I2)", " 1 2 2\n 2\n"), [[0, 1], [1, 0]]),
    ("a.rua", boeing("RUA 1 1 1 0", "(2I2) (1I2) (1F4.1) (1F4.1)", "F 1 0\n 1 2\n 1\n 2.5\n 9.0\n", 1), [[2.5]]),
    ("a.rue", boeing("RUE 2 1 2 4", "(2I2) (2I2) (4F3.0)", " 1 3\n 2 1\n 1. 2. 3. 4.\n"), [[4, 2], [3, 1]]),
    (
        "a.rse",
        boeing("RSE 2 2 4 6", "(3I2) (4I2) (6F3.0)", " 1 3 5\n 1 2 2 1\n 1. 2. 3. 4. 5. 6.\n"),
        [[7, 7], [7, 7]],
    ),
    ("a.smtx", "2, 3, 3\n0 2 3 \n2 0 1 \n", [[1, 0, 1], [0, 1, 0]]),
    ("a.tns", "# note\n1 1 2 3\n2 1 1 4\n1 1 2 0.5\n", [[[0, 3.5]], [[4, 0]]]),
    ("a.tns", "3 1\n2 1 2\n1 1 1 5\n", [[[5, 0]], [[0, 0]]]),
    ("a.tns", "1 2 5\n", [[0, 5]]),
    ("a.txt", "# note\n0 1 1.5\n\n1\t2  -2 # note\n% note\n2 0 4", EDGES),
    ("a.txt", "0.0e+00 1.0e+00 1.5\n1.0 2.0 -2\n2 0 4\n", EDGES),
    ("a.csv", 'Roads in 2024,,\n,,\na,b,cost\n"0","1","1.5"\n1, 2, -2\n,,\n2,0,4\n', EDGES),
    ("a.csv", "0;1;1.5;\n1;2;-2;\n2;0;4;\n", EDGES),
    ("a.csv", ",weight,Target,Source,note\n0,1.5,1,0,a b\n#9,9,1,1,x\n1,-2,2,1,\n2,4,0,2,c\n", EDGES),
    ("a.tsv", "From node\tTo node\tEdge weight\n0\t1\t1.5\n1\t2\t-2\n2\t0\t4\n", EDGES),
    ("a.txt", "# src dst timestamp\n0 1 1700000000\n", [[0, 1], [0, 0]]),
    ("a.txt", "Road network\n0 1\n", [[0, 1], [0, 0]]),
    ("a.csv", "from,to,weight\n-,-,km\n0,1,2\n", [[0, 2], [0, 0]]),
    # What a file declares
    ("out.a", "% bip unweighted\n% 3 2 4\n1 1\n1 4\n2 3\n", [[1, 0, 0, 1], [0, 0, 1, 0]]),
    ("out.a", "% bip weighted\n1 1 5 1082040961\n1 3 2 1082040962\n", [[5, 0, 2]]),
    ("out.a", "% sym unweighted\n% 2 3 3\n1 2 \n2 3 \n", PATH),
    ("out.a", "% sym positive\n1 2 2\n2 1 3\n2 3 7\n", WEIGHTED_PATH),
    ("out.a", "% asym unweighted\n% 1 3 3\n1 2 1 1082040961\n", matrix_of((3, 3), {(0, 1): 1})),
    ("a.txt", "# Undirected graph\n# Nodes: 10 Edges: 2\n0 1\n1 2\n", np.pad(PATH, (0, 7)).tolist()),
    ("a.txt", "# Undirected graph: a.txt\n# Nodes: 3 Edges: 2\n0 1\n1 0\n1 2\n", PATH),
    ("a.txt", "# Directed graph\n# Nodes: 2 Edges: 1\n0 2\n", matrix_of((3, 3), {(0, 2): 1})),
    ("a.txt", "# Nodes: 2 Edges: 0\n", [[0, 0], [0, 0]]),
    ("a.gr", "c 9 9\nc\np sp 4 2\nc arcs\na 1 2 5\nc\na 3 1 7\n", matrix_of((4, 4), {(0, 1): 5, (2, 0): 7})),
    ("a.max", "p max 2 1\nn 1 s\nn 2 t\na 1 2 2000\n", [[0, 2000], [0, 0]]),
    ("a.col", "c a path\np edge 3 2\ne 1 2\ne 3 2\n", PATH),
    ("a.col", "p edge 3 4\ne 1 2\ne 2 1\ne 2 3\ne 3 2\n", PATH),
    ("a.graph", "% a path\n3 2\n2\n1 3\n2\n", PATH),
    ("a.graph", "3 3\n2 3\n1 3\n1 2\n", (1 - np.eye(3)).tolist()),
    ("a.graph", "3 1\n\n3\n% note\n2\n", [[0, 0, 0], [0, 0, 1], [0, 1, 0]]),
    ("a.metis", "3 2 011 2\n9 9 2 5\n9 9 1 5 3 7\n9 9 2 7\n", WEIGHTED_PATH),
    ("a.graph", "0 1 1.5\n1 2 -2\n2 0 4\n", EDGES),
    ("a.graph", "1 2\n2 1\n", [[0, 0, 0], [0, 0, 1], [0, 1, 0]]),
    # As NetworkX, pandas and R write edges
    ("a.txt", "0 1 {}\n", [[0, 1], [0, 0]]),
    ("a.txt", "0 1 {'weight': 1.5}\n1 2 {'to': 'a b', 'weight': np.int64(-2)}\n2 0 {'weight': 4, 'x': 9}\n", EDGES),
    ("a.csv", "0,1,{}\n1,0,{'weight': 2}\n", [[0, 1], [2, 0]]),
    ("a.csv", ",0,1\n0,5,6\n", matrix_of((7, 7), {(5, 6): 1})),
    ("a.csv", "0,1,2\n5,6,0.5\n", matrix_of((7, 7), {(5, 6): 0.5})),
    ("a.tsv", "\t0\t1\t2\n0\t0\t1\t1.5\n1\t1\t2\t-2\n2\t2\t0\t4\n", EDGES),
    ("a.txt", '"V1" "V2"\n"1" 0 1\n', [[0, 1], [0, 0]]),
    ("a.csv", "0,1\n1,0\n", [[0, 1], [1, 0]]),
    ("a.csv", ",0,1\n,1,0\n", [[0, 1], [1, 0]]),
    ("a.csv", "from_user,to_user,minutes\n0,1,1.5\n1,2,-2\n2,0,4\n", EDGES),
    ("a.csv", "protein1,protein2,combined_score\n0,1,900\n", [[0, 900], [0, 0]]),
    ("a.csv", "row,col,value\n0,1,2\n1,0,3\n", [[0, 2], [3, 0]]),
]
SAVINGS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    ".gz": lambda text: gzip.compress(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()),
    ".bz2": lambda text: bz2.compress(text.encode()),
    ".xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize(("name", "text", "expected"), READABLE, ids=range(len(READABLE)))
def test_text_is_read_however_it_was_saved(write, name, text, expected):
    for saving, save in SAVINGS.items():
        assert load(write(name + saving * (saving[0] == "."), save(text))).toarray().tolist() == expected, saving


ONE, TWO = (f"{MM}1 1 1\n1 1 {value}\n".encode() for value in (1, 2))


@pytest.mark.parametrize("pack", [tar, zipped, lambda members: gzip.compress(tar(members))])
@pytest.mark.parametrize(
    "members",
    [
        {"bus/bus_b.mtx": TWO, "bus/bus.mtx": ONE, "bus/bus_coord.mtx": TWO},
        {"a/meta.a": b"name: a", "a/out.a": b"% asym unweighted\n1 1\n"},
        {"README.html": b"<html>", "__MACOSX/._a.tns.gz": b"\0", "../a.tns.gz": gzip.compress(b"1 1 1\n")},
    ],
    ids=["SuiteSparse", "KONECT", "the only one"],
)
def test_the_matrix_of_an_archive_is_read_and_nothing_is_extracted(write, pack, members, tmp_path):
    assert load(path := write("a", pack(members))).toarray().tolist() == [[1]]
    assert list(tmp_path.iterdir()) == [path]


def test_an_archive_is_read_to_its_checksum(write):
    content = gzip.compress(tar({"a/a.mtx": ONE, "a/rest": np.random.default_rng(0).bytes(2**24 + 2**20)}), 0)
    with pytest.raises(FormatError, match="damaged"):
        load(write("a.tar.gz", content[:-8] + bytes(8)))


@pytest.mark.parametrize("layout", [np.array, sparse.csc_array])
@pytest.mark.parametrize("factor", [0, 1, 1 + 2j])
def test_matlab_7_3_is_read(write, layout, factor):
    matrix = random_matrix(0)[:5] * factor
    for variables in ({"M": layout(matrix)}, {"Problem": {"b": np.ones((5, 1)), "A": layout(matrix)}}):
        np.testing.assert_array_equal(load(write("a.mat", mat73(variables))).toarray(), matrix)


def test_a_mat_file_cannot_name_another_file(write):
    secret = write("secret", np.ones(1).tobytes())

    def change(file):
        file.create_dataset("A", (1, 1), "f8", external=[(secret, 0, 8)]).attrs["MATLAB_class"] = "double"

    with pytest.raises(FormatError, match="within this file"):
        load(write("a.mat", mat73({}, change)))


@pytest.mark.parametrize("layout", [np.array, sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("seed", range(3))
def test_matrix_market_from_scipy_is_read_back(write, layout, symmetry, seed):
    half = random_matrix(seed) + (1j * random_matrix(9) if seed or symmetry == "hermitian" else 0)
    other = {"general": 0, "symmetric": half.T, "skew-symmetric": -half.T, "hermitian": half.conj().T}[symmetry]
    path = write("a.mtx", saved(scipy.io.mmwrite, layout(half + other), symmetry=symmetry))
    np.testing.assert_array_equal(load(path).toarray(), half + other)


@pytest.mark.parametrize("seed", range(3))
def test_harwell_boeing_from_scipy_is_read_back(tmp_path, seed):
    scipy.io.hb_write(tmp_path / "a.hb", sparse.csc_array(random_matrix(seed)))
    np.testing.assert_array_equal(load(tmp_path / "a.hb").toarray(), random_matrix(seed))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia"])
def test_npz_of_every_layout_is_read_back(write, layout, pack):
    content = saved(sparse.save_npz, sparse.csr_array(random_matrix(0)).asformat(layout))
    np.testing.assert_array_equal(load(write("a", pack(content))).toarray(), random_matrix(0))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("options", [{}, {"do_compression": True}, {"format": "4"}])
@pytest.mark.parametrize("layout", [np.array, sparse.csc_array])
def test_the_only_matrix_of_a_mat_file_is_read(write, layout, options, pack):
    matrix = random_matrix(0) + 1j * random_matrix(1)
    content = saved(scipy.io.savemat, {"M": layout(matrix), "note": "text"}, **options)
    np.testing.assert_array_equal(load(write("a.mat", pack(content))).toarray(), matrix)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.mtx", MM + "2 2 5\n1 2 2\n1 1 0\n1 2 3\n2 2 1\n2 2 -1\n"),
        ("a.txt", "0 1 2\n0 0 0\n0 1 3\n1 1 0\n"),
        ("a.npz", npz(data=[2, 0, 3, 0], indices=[1, 0, 1, 1], indptr=[0, 3, 4])),
        (
            "a.mat",
            saved(
                scipy.io.savemat,
                {"Problem": {"A": sparse.csc_array([[0, 5.0], [0, 0]]), "Zeros": sparse.csc_array(np.eye(2))}},
            ),
        ),
    ],
    ids=["mtx", "edges", "npz", "mat"],
)
def test_repeats_are_summed_and_stored_zeros_stay(write, name, content):
    matrix = load(write(name, content))
    assert (matrix.indptr.tolist(), matrix.indices.tolist(), matrix.data.tolist()) == ([0, 2, 3], [0, 1, 1], [0, 5, 0])


def test_narrow_integers_do_not_wrap_when_summed(write):
    path = write("a.npz", npz(data=np.int8([100, 100]), indices=[0, 0], indptr=[0, 2, 2]))
    assert load(path).data.tolist() == [200]


def test_a_tensor_may_have_more_cells_than_int64_counts(write):
    tensor = load(write("a.tns", f"1 1 1 2.5\n{2**27} {2**27} {2**27} 1\n1 1 1 1\n"))
    assert (tensor.shape, tensor.data.tolist()) == ((2**27,) * 3, [3.5, 1])


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        ("a.txt", "2 2 1\n1 2 5\n", {"header": True}, [[0, 5], [0, 0]]),
        ("a.txt", "2 2 1\n1 2 5\n", {"header": False}, [[0, 0, 0], [0, 0, 5], [0, 0, 1]]),
        ("a.txt", "2 1\n0 1\n", {"header": True}, [[0, 1], [0, 0]]),
        ("a.txt", "2 2 1\n1 1\n", {"header": True, "base": 1}, [[1, 0], [0, 0]]),
        ("a.csv", "0,1\n1,0\n", {"header": True}, [[0, 0], [1, 0]]),
        ("a.txt", "1 2\n", {"base": 1}, [[0, 1], [0, 0]]),
        ("a.txt", "0 1 5\n2 1 7\n1 2 7\n", {"symmetric": True}, WEIGHTED_PATH),
        ("a.txt", "# Undirected graph\n0 1\n", {"symmetric": False}, [[0, 1], [0, 0]]),
        ("a.txt", "# Nodes: 2 Edges: 1\n30 4\n", {"renumber": True}, [[0, 0], [1, 0]]),
        ("a.txt", "0 1 {'cost': 3, 'weight': 2}\n", {"weight": "cost"}, [[0, 3], [0, 0]]),
        ("a.txt", "0 1 {'weight': 2}\n", {"weight": False}, [[0, 1], [0, 0]]),
        ("a.txt", "3 2\n2\n1 3\n2\n", {"format": "metis"}, PATH),
        ("a.txt", "1 1 2 5\n", {"format": "tns", "shape": (1, 1, 3)}, [[[0, 5, 0]]]),
        ("a.tns", "0 0 1 5\n", {"base": 0}, [[[0, 5]]]),
        ("a.tns", "1 1 2 1\n1 1 1 5\n", {"header": True}, [[[5, 0]]]),
    ],
)
def test_keywords_settle_what_a_file_leaves_open(write, name, text, options, expected):
    assert load(write(name, text), **options).toarray().tolist() == expected


FIVE = {name: sparse.csc_array([[at + 1.0]]) for at, name in enumerate("ABCDE")}
NESTED = {"n": np.ones((1, 1)), "S": {"inner": {"K": sparse.csc_array([[7.0]])}}}
RATINGS = "userId,movieId,rating,timestamp\n1,1,4,964982703\n2,3,5,964981247\n"
LOG = "".join(f"0 1 {second}\n" for second in range(0, 60, 3))
ONE_TO_TWO = matrix_of((3, 3), {(1, 2): 1})
OPEN = [
    ("a.txt", "1 2 1082040961\n1 2 1082414391\n", {"weight": False}, matrix_of((3, 3), {(1, 2): 2})),
    ("a.txt", "0 0 1082040961\n", {"weight": 2}, [[1082040961]]),
    ("a.txt", "1 2 1289241911.7\n", {"weight": False}, ONE_TO_TWO),
    ("a.txt", "1 2 20240131\n", {"weight": False}, ONE_TO_TWO),
    ("a.txt", "1 2 1998\n", {"weight": False}, ONE_TO_TWO),
    ("a.txt", "1 2 2024-01-31\n", {"weight": False}, ONE_TO_TWO),
    ("a.txt", LOG, {"weight": False}, [[0, 20], [0, 0]]),
    ("a.csv", "source,target,created_at\n1,2,17\n", {"weight": False}, ONE_TO_TWO),
    ("a.csv", "source,target,created_at\n1,2,2024-01-31 10:00\n", {"weight": False}, ONE_TO_TWO),
    ("a.csv", "source,target,cost,length\n0,0,2,3\n", {"weight": "length"}, [[3]]),
    ("a.csv", "1,2,\n2,0,5\n", {"weight": False}, matrix_of((3, 3), {(1, 2): 1, (2, 0): 1})),
    ("a.csv", "head,relation,tail\n1,0,2\n", {"columns": ("head", "tail"), "weight": False}, ONE_TO_TWO),
    ("a.csv", "day,sender,receiver\n7,1,2\n", {"columns": ("sender", "receiver"), "weight": False}, ONE_TO_TWO),
    ("a.csv", "day,sender,receiver\nMon,1,2\n", {"columns": (1, 2), "weight": False}, ONE_TO_TWO),
    ("a.csv", "# day,sender,receiver\n7,1,2\n", {"columns": ("sender", "receiver"), "weight": False}, ONE_TO_TWO),
    ("a.csv", "receiver,sender\n2,1\n", {"columns": ("sender", "receiver")}, ONE_TO_TWO),
    ("a.txt", "9 0 1 1.5\n9 1 2 -2\n9 2 0 4\n", {"columns": (1, 2), "weight": 3}, EDGES),
    ("a.min", "p min 2 1\nn 1 4\na 1 2 0 4 9\n", {"weight": 4}, [[0, 9], [0, 0]]),
    ("a.csv", RATINGS, {"shape": "rectangular"}, matrix_of((3, 4), {(1, 1): 4, (2, 3): 5})),
    ("a.csv", RATINGS, {"shape": "square"}, matrix_of((4, 4), {(1, 1): 4, (2, 3): 5})),
    ("a.csv", "row,col,value\n0,2,5\n", {"shape": (2, 3)}, [[0, 0, 5], [0, 0, 0]]),
    ("out.a", "% asym unweighted\n% 1 1 1\n2 3\n", {"shape": (3, 3)}, ONE_TO_TWO),
    ("a.txt", f"9 {2**64}\n10 9\n-5 10\n", {"renumber": True}, np.eye(4)[[2, 3, 1, 0]] * [[1], [1], [1], [0]]),
    ("a.tns", f"5 {10**12} 7 2.5\n", {"renumber": True}, [[[2.5]]]),
    ("a.csv", "from,to,weight\nAl,Bo B,1.5\nBo B,Cy,-2\nCy,Al,4\n", {"renumber": True}, EDGES),
    ("a.txt", "al bo {'weight': 1.5}\nbo cy {'weight': -2}\ncy al {'weight': 4}\n", {"renumber": True}, EDGES),
    ("a.txt", "v v\nu v\n", {"renumber": True, "header": False}, [[0, 1], [0, 1]]),
    ("a.txt", "al bo\nbo al\n", {"renumber": True, "header": False}, [[0, 1], [1, 0]]),
    ("a.csv", b"from,to\nM\xfcller,M\xf6ller\n", {"renumber": True}, [[0, 0], [1, 0]]),
    (
        "a.tsv",
        "head\trelation\ttail\nNew York\tin\tUSA\n",
        {"renumber": True, "header": True, "columns": (0, 2), "weight": False},
        [[0, 1], [0, 0]],
    ),
    ("a.csv", "0,1,2\n1,2,1\n", {"header": True}, ONE_TO_TWO),
    ("a.csv", "Roads\n0,1,2\n1,2,1\n", {"header": True}, ONE_TO_TWO),
    ("a.csv", "0,1,2\n1,0,0.5\n", {"header": False}, [[0, 2], [0.5, 0]]),
    ("a.csv", "0,1\n3,4\n", {"header": True}, matrix_of((5, 5), {(3, 4): 1})),
    ("a.csv", "source,target\n", {"shape": (1, 2)}, [[0, 0]]),
    ("a.txt", "# Undirected graph\n0 1 2\n1 0 3\n", {"symmetric": False}, [[0, 2], [3, 0]]),
    ("a.graph", "2 2 2\n1 2 1\n1 1 1\n2 1 1\n", {"format": "edges"}, [[0, 0, 0], [0, 1, 1], [0, 1, 2]]),
    ("a.mat", saved(scipy.io.savemat, FIVE), {"variable": "D"}, [[4]]),
    ("a.mat", mat73(FIVE), {"variable": "D"}, [[4]]),
    ("a.mat", saved(scipy.io.savemat, NESTED), {"variable": "S.inner.K"}, [[7]]),
    ("a.mat", mat73(NESTED), {"variable": "S.inner.K"}, [[7]]),
    ("a.zip", zipped({"d/a.mtx": ONE, "d/b.mtx": TWO}), {"member": "b.mtx"}, [[2]]),
    ("a.tar", tar({"a.mtx": ONE, "b.mtx": TWO}), {"member": "b.mtx"}, [[2]]),
]


@pytest.mark.parametrize(("name", "content", "keywords", "expected"), OPEN, ids=range(len(OPEN)))
def test_a_refusal_names_the_keywords_that_settle_it(write, name, content, keywords, expected):
    """The user adds the keywords that each refusal names, and gets no matrix until it is the right one."""
    path, given = write(name, content), {}
    while given != keywords:
        with pytest.raises(FormatError) as refusal:
            load(path, **given)
        advised = {key: keywords[key] for key in keywords.keys() - given if f"{key}=" in str(refusal.value)}
        assert advised, refusal.value
        given |= advised
    np.testing.assert_array_equal(load(path, **given).toarray(), expected)


@pytest.mark.parametrize("seed", range(8))
def test_a_table_in_any_layout_gives_the_matrix_that_the_keywords_describe(write, seed):
    rng = np.random.default_rng(seed)
    table, order, delimiter = rng.integers(3, 40, (60, 5)), rng.permutation(5), ",; \t"[seed % 4]
    names = np.array(["user", "film", "stars", "day", "device"])
    rows = [*([names] if seed < 4 else []), *table]
    path = write("a.txt", "".join(delimiter.join(map(str, row[order])) + "\n" for row in rows))
    user, film, stars = (names if seed < 4 else np.argsort(order)).tolist()[:3]
    keywords = {"columns": (user, film), "weight": stars}

    expected = sparse.coo_array((table[:, 2], table[:, :2].T)).toarray()
    np.testing.assert_array_equal(load(path, **keywords, shape="rectangular").toarray(), expected)
    np.testing.assert_array_equal(
        load(path, **keywords, shape=expected[1:, 1:].shape, base=1).toarray(), expected[1:, 1:]
    )
    expected = expected[np.unique(table[:, 0])][:, np.unique(table[:, 1])]
    np.testing.assert_array_equal(load(path, **keywords, shape="rectangular", renumber=True).toarray(), expected)


@pytest.mark.parametrize(
    ("name", "text", "options", "cause"),
    [
        ("a.txt", "3 3 1\n1 2\n", {"header": True}, "base=0 or base=1"),
        ("a.txt", "3 3 2\n0 2\n", {"header": True}, "truncated"),
        ("a.txt", "0 1\n", {"base": 2}, "no meaning"),
        ("a.mtx", MM + "1 1 0\n", {"base": 0}, "Leave out base="),
        ("a.txt", "0 1\n", {"variable": "A"}, "Leave out variable="),
        ("a.txt", "0 1\n", {"member": "a"}, "Leave out member="),
        ("a.txt", "0 1\n", {"format": "gml"}, "no format"),
        ("a.txt", "0 1 2\n", {"weight": True}, "no meaning"),
        ("a.txt", "0 1\n", {"columns": "ab"}, "no meaning"),
        ("a.txt", "0 1\n", {"columns": (0, 2)}, "not one of the 2 columns"),
        ("a.txt", "0 1\n", {"columns": (0, 1), "weight": 1}, "two roles"),
        ("a.csv", "from,to,cost\n0,1,2\n", {"weight": "price"}, "'from', 'to', 'cost'"),
        ("a.txt", "0 1 {'cost': 3}\n", {"weight": "price"}, "missing"),
        ("a.txt", "0 2\n", {"shape": (2, 2)}, "past the size"),
        ("a.txt", "0 2\n", {"shape": (3, 3, 3)}, "2 indices"),
        ("a.txt", "0 2\n", {"shape": (2**40, 3)}, "limit"),
        ("a.txt", "0 2\n", {"shape": (1, 3), "symmetric": True}, "1 by 3"),
        ("a.txt", "0 2\n", {"shape": (3, 3), "renumber": True}, "renumbering"),
        ("a.txt", "al bo\nbo cy 2\ncy al 3\n", {"renumber": True}, "damaged edge"),
        ("a.csv", "source,target\n1,2\n1,0\n", {"header": True}, "Leave out header="),
        ("a.csv", "from,to,weight\nal,bo\nbo,cy,2\ncy,al,3\n", {"renumber": True}, "damaged edge"),
        ("a.csv", "day,from,to\nMon,1\nTue,1,2\nWed,2,1\n", {"weight": False}, "damaged edge"),
        ("a.csv", "source,target\n3,3\n", {"header": True}, "no edges"),
        ("a.zip", zipped({"a.mtx": ONE}), {"member": "b.mtx"}, "'a.mtx'"),
        ("a.mat", saved(scipy.io.savemat, FIVE), {"variable": "F"}, "'A', 'B'"),
    ],
)
def test_keywords_that_settle_nothing_are_refused(write, name, text, options, cause):
    with pytest.raises(FormatError, match=cause):
        load(write(name, text), **options)


EYE = sparse.csc_array(np.eye(2))
REFUSED = [
    ("a.mtx", "", None, "empty"),
    ("a.mtx", "2 2 1\n1 1 1\n", 1, "banner is missing"),
    ("a.mtx", market("matrix coordinate rael general", "1 1 0\n"), 1, "rael"),
    ("a.mtx", MM + "2 2\n", 2, "sizes"),
    ("a.mtx", MM + "2 2 2\n1 1 1\n", 3, "truncated"),
    ("a.mtx", MM + "2 2 1\n1 1 1\n\n2 2 1\n", 5, "more entries"),
    ("a.mtx", MM + "2 2 2\n1 1 1\n% note\n3 1 1\n", 5, "row 3 is outside"),
    ("a.mtx", MM + "2 2 1\n1 0 1\n", 3, "column 0 is outside"),
    ("a.mtx", MM + "2 2 1\n1 1 1,5\n", 3, "comma"),
    ("a.mtx", MM + "2 2 1\n1 1 2abc", 3, "2abc"),
    ("a.mtx", MM + "2 2 1\n1 1 1e999\n", 3, "range"),
    ("a.mtx", MM + "2 2 1\n1 1 1 2\n", 3, "4 fields"),
    ("a.mtx", market("matrix coordinate integer general", "1 1 1\n1 1 1.5\n"), 3, "whole number"),
    ("a.mtx", market("matrix coordinate integer general", "1 1 2\n" + f"1 1 {2**62}\n" * 2), None, "64 bits"),
    ("a.mtx", market("matrix coordinate real symmetric", "2 3 0\n"), 2, "2 by 3"),
    ("a.mtx", market("matrix coordinate real symmetric", "2 2 2\n2 1 1\n1 2 1\n"), 4, "mirror"),
    ("a.mtx", market("matrix coordinate real skew-symmetric", "2 2 1\n1 1 1\n"), 3, "diagonal"),
    ("a.mtx", market("matrix coordinate complex hermitian", "2 2 1\n1 1 1 1\n"), 3, "diagonal"),
    ("a.rua", boeing("RUA 2 2 2 0", "(3I2) (2I2) (2F5.1)", " 1 2 3\n 1 2\n  1.0  2."), 7, "truncated"),
    ("a.rua", boeing("RUA 2 2 2 0", "(3I2) (2I2) (2F5.1)", " 1 4 3\n"), 5, "pointers fall"),
    ("a.rua", boeing("RUA 2 2 2 0", "(3I2) (2I2) (2F5.1)", " 1 2 3\n 1\n"), 6, "2 fields"),
    ("a.rua", boeing("RUA 1 1 1 0", "(2I2) (1I2) (1F5.1)", " 1 2\n 1\n   15\n"), 7, "decimal point"),
    ("a.smtx", "2, 2, 2\n0 1 2\n0\n", 3, "truncated"),
    ("a.smtx", "2, 2, 2\n0 1 1\n0 1\n", 2, "last pointer"),
    ("a.smtx", "2, 2, 2\n0 1 2\n0 2\n", 3, "outside"),
    ("a.tns", "1 1 1 2\n1 0 1 1\n", 2, "base=0"),
    ("a.tns", "1 1 1 1\n1 1 1\n", 2, "3 fields"),
    ("a.tns", "2 2 2 1\n1 1 1 5\n", 1, "header=True"),
    ("a.txt", "3 3 2\n1 2 1\n2 3 1\n", 1, "header=True"),
    ("a.txt", "3 3 9\n1 2 1\n2 3 1\n", 1, "header=True"),
    ("a.txt", "3 2\n0 1\n1 2\n", 1, "header=True"),
    ("a.txt", "3 9\n0 1\n1 2\n", 1, "header=True"),
    ("a.txt", "3 3 2\n1 2\n2 3\n", 1, "header=True"),
    ("a.txt", "# Nodes: 3 Edges: 2\n0 1\n", 2, "truncated"),
    ("a.txt", "0 1 50%\n", 1, "50%"),
    ("a.txt", "0 1\n-1 2\n", 2, "below 0"),
    ("a.txt", "O 1\n1 2\n", 1, "'O' is not a whole number"),
    ("a.txt", "0 l\n1 2 3\n", 1, "damaged edge"),
    ("a.txt", "ann bob\nbob eve\n", 1, "node numbers"),
    ("a.csv", "0;1;2\n1;0;2,5\n", 2, "comma"),
    ("a.csv", "0,1,2,5\n", 1, "4 columns"),
    ("a.csv", "source,target\n0,1,5\n", 2, "header names 2"),
    ("a.csv", "0,1,\n1,0,5\n", 1, "empty here"),
    ("a.tsv", "0\t1\t\n1\t0\t5\n", 1, "every edge a weight"),
    ("a.csv", "source,target,weight\n0,1,\n1,0,5\n", 2, "empty field"),
    ("a.csv", "source,target\n", None, "header 'source', 'target' and no edges"),
    ("a.csv", "user,item\n", None, "header 'user', 'item' and no edges"),
    ("a.txt", "+1 3:0.5 7:1\n-1 2:1\n", None, "LIBSVM"),
    ("a.net", "*Vertices 3\n*Edges\n1 2 1\n", None, "Pajek"),
    ("a.xlsx", zipped({"[Content_Types].xml": b""}), None, "spreadsheet"),
    ("a.npy", saved(np.save, [1]), None, "dense NumPy"),
    ("a.zst", b"\x28\xb5\x2f\xfd", None, "zstd"),
    ("out.a", "% sym unweighted\n% 3 3 3\n1 2\n2 3\n", 4, "2 of the 3 edges"),
    ("out.a", "% asym unweighted\n0 1\n", 2, "base=0"),
    ("a.gr", "p sp 3 2\na 1 2 5\n", 2, "1 of the 2 edges"),
    ("a.gr", "p sp 3 1\na 1 4 5\n", 2, "past the size of 3"),
    ("a.graph", "3 2\n2\n1 3\n", 3, "3 of 4 neighbours"),
    ("a.graph", "3 2\n2\n1 4\n2\n", 3, "vertex 4 is outside"),
    ("a.graph", "3 1\n2\n1 3\n2\n", None, "do not fit"),
    ("a.txt", "0 1 {}\n1 2 {'weight': 2", 2, "4 fields"),
    ("a.csv", "0,1\n#N/A,2\n", 2, "#N/A"),
    ("a.csv", "source,target,cost,length\n0,1,2,3\n", 2, "weight"),
    ("a.gz", gzip.compress(b"0 1\n" * 99)[:-9], None, "truncated"),
    ("a.bz2", bz2.compress(b"0 1\n" * 99)[:-9], None, "truncated"),
    ("a.xz", lzma.compress(b"0 1\n" * 99)[:-9], None, "truncated"),
    ("a.tar", tar({"a.mtx": ONE})[:530], None, "truncated"),
    ("a.zip", zipped({"a.mtx": ONE})[:-9], None, "truncated"),
    ("a.bin", b"\x80\x04\0\0", 1, "binary"),
    ("a.npz", npz()[:-30], None, "truncated"),
    ("a.npz", npz(indices=[0, 7]), None, "inconsistent"),
    ("a.npz", npz(indices=[0, 0.5]), None, "integer"),
    ("a.npz", npz(indptr=[0, 1, 1]), None, "last pointer"),
    ("a.npz", npz(data=np.array([1, 2], object)), None, "pickled"),
    ("a.npz", saved(np.savez, x=[1]), None, "save_npz"),
    ("a.mat", saved(scipy.io.savemat, {"A": EYE})[:-9], None, "truncated"),
    ("a.mat", saved(scipy.io.savemat, {"A": EYE, "B": EYE}), None, "2 matrices"),
    ("a.mat", b"MATLAB 7.3".ljust(124) + b"\0\2IM", None, "damaged"),
    (
        "a.mat",
        mat73({"A": sparse.csc_array((2, 2))}, lambda file: file["A/jc"].__setitem__(1, 10**6)),
        None,
        "pointers fall",
    ),
]


@pytest.mark.parametrize(("name", "content", "line", "cause"), REFUSED, ids=[case[3] for case in REFUSED])
def test_an_error_names_the_file_the_line_and_the_cause(write, name, content, line, cause):
    path = write(name, content)
    where = re.escape(str(path)) + (f", line {line}" if line else "")
    with pytest.raises(FormatError, match=f"^{where}: .*{cause}"):
        load(path)


def test_what_is_not_a_file_is_refused(tmp_path):
    for path in (tmp_path / "missing.mtx", tmp_path, 3):
        with pytest.raises(FormatError, match="path"):
            load(path)


def npz_that_claims(count):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("format.npy", saved(np.save, "csr"))
        archive.writestr("shape.npy", saved(np.save, [2, 2]))
        header = {"descr": "<f8", "fortran_order": False, "shape": (count,)}
        archive.writestr("data.npy", saved(np.lib.format.write_array_header_1_0, header))
    return file.getvalue()


def claim_many_values(file):
    del file["A/data"]
    file["A"].create_dataset("data", (10**12,), "f8", chunks=(9,))


HUGE = [
    ("a.mtx", MM + f"{2**28 + 1} 1 0\n", "limit"),
    ("a.mtx", MM + f"9 9 {10**12}\n", "limit"),
    ("a.mtx", MM + f"{2**28} {2**28} {2**28}\n1 1 1\n", "truncated"),
    ("a.mtx", market("matrix array real symmetric", "99999 99999\n"), "limit"),
    ("a.rua", boeing(f"RUA 9 9 {10**12} 0", "(3I2) (2I2) (2F5.1)", ""), "limit"),
    ("a.smtx", f"{10**12}, 1, 1\n", "limit"),
    ("a.txt", f"0 {10**12}\n", "limit"),
    ("a.txt", "0" * (faults.MAX_LINE + 1), "limit"),
    ("a.tns", "1 " * 30, "limit"),
    ("a.txt", f"# Nodes: {10**12} Edges: 1\n0 1\n", "limit"),
    ("out.a", f"% sym unweighted\n% {10**12} 9 9\n1 2\n", "limit"),
    ("a.gr", f"p sp {10**12} 1\n", "limit"),
    ("a.metis", f"9 {10**12}\n", "limit"),
    ("a.mat", mat73({"A": sparse.csc_array((2**30, 1))}), "limit"),
    ("a.mat", mat73({"A": EYE}, claim_many_values), "limit"),
    ("a.npz", npz(shape=[2, 10**12]), "limit"),
    ("a.npz", npz_that_claims(10**12), "limit"),
    ("a.npz", npz_that_claims(10**8), "truncated"),
    ("a.mat", saved(scipy.io.savemat, {"Problem": {"A": sparse.csc_array((2**30, 1))}}), "limit"),
]


@pytest.mark.parametrize(("name", "content", "cause"), HUGE, ids=[case[0] for case in HUGE])
def test_a_huge_size_is_refused_before_it_is_allocated(write, name, content, cause):
    path = write(name, content)
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=cause):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pack", ["gz", "bz2", "xz", "zip"])
def test_a_compressed_bomb_is_refused_quickly(write, pack):
    if pack == "zip":
        content = zipped({"a.txt": b"\n" * 2**25})
    else:  # Streams may be joined, so this is 4 GiB of blank lines.
        content = {"gz": gzip, "bz2": bz2, "xz": lzma}[pack].compress(b"\n" * 2**22) * 2**10
    start = time.process_time()
    with pytest.raises(FormatError, match="times its size"):
        load(write(f"a.{pack}", content))
    assert time.process_time() - start < 2


def test_files_of_many_blocks_keep_their_values_and_line_numbers(write):
    count = 300_000
    body = "".join(f"{at} {at % 7} {at}.5\n" for at in range(count))
    np.testing.assert_array_equal(load(write("a.txt", body)).data, np.arange(count) + 0.5)
    for last in ("1 1 x", "-1 1 1"):
        with pytest.raises(FormatError, match=f"line {count + 3}:"):
            load(write("a.txt", f"{body}\n# note\n{last}\n"))
    columns = " ".join(map(str, range(count)))
    np.testing.assert_array_equal(
        load(write("a.smtx", f"1, {count}, {count}\n0 {count}\n{columns}")).indices, range(count)
    )


def test_damage_gives_a_matrix_or_a_format_error(write):
    rng, refused = np.random.default_rng(0), 0
    files = [(name, text.encode()) for name, text, _ in READABLE] + [("a.npz", npz())]
    files.append(("a.mat", saved(scipy.io.savemat, {"A": EYE}, do_compression=True)))
    files += [("a.zip", zipped({"a.mtx": ONE})), ("a.tgz", gzip.compress(tar({"a.mtx": ONE}))), ("a.mat", mat73(FIVE))]
    for name, content in files * 30:
        at = rng.integers(len(content))
        inserted = bytes(rng.choice(list(b'019 \n,;.-e"#x\xff'), rng.integers(2)).tolist())
        try:
            assert load(write(name, content[:at] + inserted + content[at + rng.choice([0, 1, 999]) :])).ndim >= 2
        except FormatError:
            refused += 1
    assert refused > 10 * len(files)


def test_a_damaged_mat_file_does_not_crash_the_process(write):
    content, refused = saved(scipy.io.savemat, {"Problem": {"A": EYE, "name": "ab"}}), 0
    for at, bit in itertools.product(range(128, len(content)), [0x01, 0x20]):
        try:
            assert load(write("a.mat", content[:at] + bytes([content[at] ^ bit]) + content[at + 1 :])).ndim == 2
        except FormatError:
            refused += 1
    assert refused > 50
