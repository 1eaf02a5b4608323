"""Squares, triangles and edges in text, and PLINK's files, with what may be wrong in them."""

import gzip
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from mkcf.io.dataset.loading import open_dataset
from mkcf.io.formats import text_table
from mkcf.io.formats.edges import Numbering
from mkcf.memory import Budget
from mkcf.options import ReadOptions
from tests.helpers import blobs, gaussian_kernel, run, squared_distances
from tests.io import layouts
from tests.io.forms import read, refusal
from tests.io.layouts import labelled, lower, named, text, upper

POINTS = blobs(30)[0]
D, K = squared_distances(POINTS), gaussian_kernel(POINTS)
WORDS = layouts.names_for(K)


def written(content, path="e.txt"):
    Path(path).write_bytes(content.encode())
    return path


@pytest.mark.parametrize(
    "names",
    [
        ["id", "label", "target", *WORDS[3:-1], "total"],
        [str(1000 - 7 * row) for row in range(30)],
        [f"500.{10 * row:03}" for row in range(30)],
        ["NA", "a b", "a,b", '"', *WORDS[4:]],
    ],
)
@pytest.mark.parametrize("form", ["both", "shuffled", "above", "side"])
def test_a_square_may_have_any_names(names, form):
    frame = pd.DataFrame(K, names, names)
    frame = frame[names[::-1]] if form == "shuffled" else frame
    frame.to_csv("k.csv", header=form != "side", index=form != "above")
    dataset, values = read("k.csv")
    assert_array_equal(values["k"], K)
    assert (dataset.ids, dataset.inputs[0].role, dataset.warnings) == (names, "kernel", ())


def test_a_square_without_names_keeps_a_missing_diagonal():
    spec = text("d.tsv", np.where(np.eye(30), np.nan, D))
    with open_dataset([spec], ReadOptions("distance", missing="skip"), Budget()) as dataset:
        assert (dataset.samples, dataset.ids) == (30, None)


@pytest.mark.parametrize("corner", ["NA", "", "inf"])
def test_a_gap_in_the_corner_does_not_turn_values_into_names(corner):
    spec = text("d.csv", [[corner, *D[0, 1:]], *D[1:]], ",")
    options = {"role": "distance", "missing": "skip"}
    assert "--header if they are names, or --no-header" in refusal(spec, **options)
    for header, samples in [(False, 30), (True, 29)]:
        with open_dataset([spec], ReadOptions(header=header, **options), Budget()) as dataset:
            assert dataset.samples == samples


def test_totals_below_a_square_are_left_out():
    dataset, values = read(text("d.tsv", [*labelled(D), ["Total", *D.sum(0)]]), role="distance")
    assert_array_equal(values["d"], D)
    assert "totals" in dataset.warnings[0]


def test_columns_are_matched_only_where_their_names_allow():
    rows = labelled(K)
    rows[0][3] = "X" + rows[0][3]  # as R renames a column
    assert_array_equal(read(text("k.tsv", rows))[1]["k"], K)
    rows[0][1:3] = rows[0][2:0:-1]
    assert "cannot be matched" in refusal(text("k.tsv", rows), role="kernel")


@pytest.mark.parametrize("rows", [K[:-1], labelled(K)[:-1]])
def test_a_square_that_lacks_a_row_is_refused(rows):
    assert "29 x 30" in refusal(text("k.tsv", rows), role="kernel")


@pytest.mark.parametrize("matrix", [K, D, POINTS @ POINTS.T])
@pytest.mark.parametrize("half", [lower, upper])
@pytest.mark.parametrize("has_diagonal", [False, True])
def test_a_bare_triangle_shows_whether_it_has_a_diagonal(matrix, half, has_diagonal):
    dataset, _ = read(text("m.txt", half(matrix, has_diagonal)), role="kernel")
    assert dataset.samples == 30
    assert bool(dataset.warnings) == (has_diagonal and np.ptp(matrix.diagonal()) > 0)


def test_ids_settle_a_triangle_of_samples_along_a_line():
    places = np.cumsum(np.random.default_rng(0).random((30, 1)), axis=0)
    spec = text("d.txt", lower(squared_distances(places), False))
    assert "--ids with 29 ids if it has one, or 30" in read(spec, role="distance")[0].warnings[0]
    dataset, _ = read(spec, role="distance", ids=layouts.id_file(D))
    assert (dataset.ids, dataset.warnings) == (WORDS, ())


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([[30], *named(lower(D, False))[:-1]], "29 rows of 30"),
        ([[30], *named(D)[:-1]], "29 rows of 30"),
        (upper(D, True)[:-4], "26 rows of 30"),
        ([*lower(D, True), [1, 2]], "line 31 has 2 values, where the rows above call for 31"),
        ([*lower(D, True), [1, "x", *D[0, 1:]]], "line 31, value 2, has 'x'"),
    ],
)
def test_a_broken_triangle_is_refused(rows, words):
    assert words in refusal(text("d.txt", rows), role="distance")


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (
            "  3\nSquir Monk 0 1 2\nJpn Macaq  1 0\n 3\nChimp      2 3 0\n",
            ["Squir Monk", "Jpn Macaq", "Chimp"],
        ),
        ("\t3\nfile 1\nfile 2\t1\nfile 3\t2\t3\n", ["file 1", "file 2", "file 3"]),
        ("3\nK 1990    \nK 1991     1.0\nLonger 199 2.0 3.0\n", ["K 1990", "K 1991", "Longer 199"]),
        (
            "3\nK1990     0.0 1.0 2.0\nK1991     1.0 0.0 3.0\nK         2.0 3.0 0\n",
            ["K1990", "K1991", "K"],
        ),
        ("3\r\n10\r\n20 1\r\n\r\n30 2 3\r\n", ["10", "20", "30"]),
    ],
)
def test_names_in_phylip(content, names):
    dataset, values = read(written(content), role="distance")
    assert dataset.ids == names
    assert_array_equal(values["e"][np.tril_indices(3, -1)], [1, 2, 3])


def test_plink_ids():
    spec = layouts.plink("g.rel.bin", K[:3, :3].astype("f4"), K[:3])
    for content, ids in [
        ("#IID\na\nb\nc\n", ["a", "b", "c"]),
        ("#FID\tIID\n0\ta\n0\tb\n0\tc\n", ["a", "b", "c"]),
        ("f 1\nf 2\ng 1\n", ["f_1", "f_2", "g_1"]),
    ]:
        written(content, "g.rel.id")
        assert read(spec)[0].ids == ids
    written("f 1\nf 2\n", "g.rel.id")
    assert "no square or triangle of the 2 samples" in refusal(spec)
    Path("g.rel.id").unlink()
    assert "Put g.rel.id beside it, or give --ids" in refusal(spec)
    assert read(spec, ids=written("a\nb\nc\n"))[0].ids == ["a", "b", "c"]


def edges_in(spec, **options):
    options = ReadOptions(**{"layout": "edges", "role": "kernel"} | options)
    with open_dataset([spec], options, Budget()) as dataset:
        batches, ids = dataset.inputs[0].source.pairs(1000), list(dataset.ids)
        found = [(ids[i], ids[j], v) for batch in batches for i, j, v in zip(*batch, strict=True)]
        return found, dataset


EDGES = "b\ta\t0.5\na\tc\t0\nc\tb\t-2\n"


@pytest.mark.parametrize(
    "content",
    [
        EDGES,
        EDGES.rstrip(),
        "\ufeff" + EDGES.replace("\n", "\r\n\r\n"),
        EDGES.replace("\t", "   "),
        EDGES.replace("\t", ",").replace("\n", "\n  \n"),
        "level_0\tlevel_1\t0\n" + EDGES,
        EDGES.replace("\t", ", ").replace("\n", ",\n"),
        EDGES.replace("\t", ";").replace(".", ","),
        EDGES.replace("\n", "\t7\tmore\n"),
        EDGES.replace("\n", "\n# a comment\n"),
        "A title\nfrom\tto\tweight\n" + EDGES,
        "# Nodes: 3\n# Edges: 3\n# FromNodeId\tToNodeId\tWeight\n" + EDGES,
        '"x","y","w"\n"b","a",0.5\n"a","c",0\n"c","b",-2\n',
        '"","x","y","w"\n"1","b","a",0.5\n"2","a","c",0\n"3","c","b",-2\n',
        '"x" "y" "w"\n"1" "b" "a" 0.5\n"2" "a" "c" 0\n"3" "c" "b" -2\n',
        ",0,1,2\n0,b,a,0.5\n1,a,c,0\n2,c,b,-2\n",
        "Weight,Target,Source\n0.5,a,b\n0,c,a\n-2,b,c\n",
        "source_type,target_type,source,target,w\nu,v,b,a,0.5\nu,v,a,c,0\nu,v,c,b,-2\n",
        "#FID1 IID1 FID2 IID2 KINSHIP\n0 b 0 a 0.5\n0 a 0 c 0\n0 c 0 b -2\n",
    ],
)
def test_variants_of_a_list_of_edges(content):
    found, dataset = edges_in(written(content))
    assert found == [("b", "a", 0.5), ("a", "c", 0), ("c", "b", -2)]
    assert (dataset.ids, dataset.warnings) == (["b", "a", "c"], ())


@pytest.mark.parametrize("form", ["{}", "{:.1f}", "{:.18e}"])
def test_numbered_ends_may_be_written_as_floats(form):
    rows = [[form.format(7 * row), form.format(100_000), 0.5] for row in range(20, 0, -1)]
    spec = text("e.txt", [*rows, ["1e+05", "3", 0.1]], " ")
    assert "--layout edges" in read(spec)[0].warnings[0]
    found, dataset = edges_in(spec)
    assert dataset.ids == ["3", *map(str, range(7, 141, 7)), "100000"]
    assert (found[0], found[-1]) == (("140", "100000", 0.5), ("100000", "3", 0.1))


@pytest.mark.parametrize("writer", ["pandas", "R"])
def test_edges_behind_row_numbers_are_not_silently_features(writer):
    rows = [(row + 1, row // 4, 3 * row + 7, 0.5) for row in range(30)]
    spec = text("e.txt", [[""] * (writer == "pandas") + ["i", "j", "x"], *rows])
    assert "--layout edges" in read(spec)[0].warnings[0]
    assert edges_in(spec)[0][5] == ("1", "22", 0.5)


@pytest.mark.parametrize("title", ["90 30", "My graph"])
def test_a_short_line_above_edges_is_no_header_from_r(title):
    rows = [(str(7 * row % 31), str(row + 40), 0.5) for row in range(30)]
    assert edges_in(text("e.txt", [[title], *rows], " "))[0] == rows


def test_individuals_of_two_families_stay_apart():
    spec = written("FID1 ID1 FID2 ID2 Kinship\nf 1 g 1 0.1\nf 2 g 1 0.2\n")
    assert edges_in(spec)[0] == [("f_1", "g_1", 0.1), ("f_2", "g_1", 0.2)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("1 2 #DIV/0!\n1 3 0.5\n2 3 0.5\n", "line 1, column 3, has '#DIV/0!'"),
        ("a b x\na c 0.5\nb c 0.5\n", "line 1, column 3, has 'x'"),
        ("a;b;1.855,29\na;c;2.000,50\n", "line 1, column 3, has '1.855,29'"),
        ("0.5 a b\n0.1 a c\n", "column 1 holds decimals. Name the ends with --id-column A,B"),
        ("".join(f"7 {i} {i + 1}\n" for i in range(20)), "column 1 holds one value throughout"),
        ("a #b 1\n#b c 1\na c 1\n", "the id '#b'"),
    ],
)
def test_edges_that_would_be_misread(content, words):
    assert words in refusal(written(content), layout="edges", role="kernel")


def test_a_header_that_could_be_an_edge_or_an_id():
    spec = written("0,1,2\n4,5,0.5\n5,1,0.2\n")
    assert "add --header" in edges_in(spec)[1].warnings[0]
    assert edges_in(spec, header=True)[1].ids == ["1", "4", "5"]
    ids = written("id\n1\n4\n5\n", "ids.txt")
    assert edges_in(spec, header=True, ids=ids)[1].ids == ["1", "4", "5"]


@pytest.mark.parametrize("line", ["{}\n", '"{}"\r\n', " {},\n\n", '"{}";;\n'])
def test_variants_of_a_list_of_ids(line):
    np.save("x.npy", POINTS)
    ids = written("".join(map(line.format, WORDS)), "ids.csv")
    keep = written("".join(map(line.format, WORDS[:5])), "keep.csv")
    dataset, _ = read("x.npy", ids=ids, keep_samples=keep)
    assert (dataset.ids, dataset.warnings) == (WORDS[:5], ())


def test_a_list_of_ids_with_two_columns_gets_a_warning():
    np.save("x.npy", POINTS)
    ids = text("ids.txt", enumerate(WORDS))
    assert "several columns" in read("x.npy", ids=ids)[0].warnings[0]


def test_a_long_list_is_read_across_blocks_and_keeps_its_line_numbers():
    pairs = np.random.default_rng(0).integers(9000, size=(50_000, 2))
    rows = [(str(i), str(j), float(line)) for line, (i, j) in enumerate(pairs)]
    content = Path(text("e.txt", [("a", "b", "value"), *rows])).read_text()
    Path("e.gz").write_bytes(gzip.compress(content.encode(), 1))
    found, dataset = edges_in("e.gz")
    assert found == rows
    assert dataset.ids == list(map(str, np.unique(pairs)))
    for end, words in [
        ("1\t2\n3\t4\t5\t6\n", "line 50002 has 2 fields"),
        ("1\t2\t3\n1\t2\tx\n", "line 50003, column value, has 'x'"),
        ("\t2\t3\n", "line 50002 lacks an id"),
        ("1\t2\tNA\n", "line 50002 has a missing value. Add --missing skip"),
    ]:
        assert words in refusal(written(content + end), layout="edges", role="kernel")


def test_ids_fix_the_order_of_edges_and_add_the_samples_without_any():
    spec = written(EDGES)
    found, dataset = edges_in(spec, ids=written("z\nc\nb\na\n", "ids.txt"))
    assert (found, dataset.ids) == (edges_in(spec)[0], ["z", "c", "b", "a"])
    options = {"layout": "edges", "role": "kernel", "ids": written("a\nb\n", "ids.txt")}
    assert "'c', which ids.txt does not list" in refusal(spec, **options)


def test_a_header_above_edges_without_values():
    spec = written("left,right\na,b\nb,c\n")
    assert "add --header" in edges_in(spec)[1].warnings[0]
    assert edges_in(spec, header=True)[0] == [("a", "b", 1), ("b", "c", 1)]
    assert "no column of distances" in refusal(spec, layout="edges", role="distance")


@pytest.mark.parametrize("layout", ["lower PHYLIP", "named edges"])
def test_pairs_come_through_a_pipe(layout):
    spec, options = layouts.LAYOUTS[layout](D)
    flags = [word for name, value in options.items() for word in (f"--{name}", value)]
    done = run("inspect", "-", "--as", "distance", *flags, input=Path(spec).read_text())
    assert "1 distance matrix of 30 x 30" in done.stdout


def test_ids_of_any_length_and_alphabet_keep_one_number_across_blocks(monkeypatch):
    monkeypatch.setattr(text_table, "PIECE", 20)
    names = ["a", "b" * 15, "é", "b" * 16, "b" * 17, "a", "c" * 47 + "1", "c" * 47 + "12", "b" * 15]
    rows = [(first, second, 0.5) for second in names for first in names[:2]]
    found, dataset = edges_in(text("e.txt", rows), header=False)
    assert (found, dataset.ids) == (rows, list(dict.fromkeys(names)))


def test_the_ends_may_be_named_and_hold_any_text():
    pd.DataFrame({"n": 7, "w": [0.5, 2], "u": ["a\nb", "c"], "v": "d"}).to_csv("e.csv", index=False)
    found, _ = edges_in("e.csv", id_column="U,v", value_column="w")
    assert found == [("a\nb", "d", 0.5), ("c", "d", 2)]


def test_a_space_after_each_comma_does_not_split_names():
    spec = written("gene 1, gene 2, 0.5\ngene 2, gene 3, 1\n")
    assert edges_in(spec)[1].ids == ["gene 1", "gene 2", "gene 3"]


def test_one_id_in_two_normal_forms_is_one_sample():
    spec = written("Zo\u00eb a 1\nZoe\u0308 b 2\n")
    assert edges_in(spec)[1].ids == ["Zo\u00eb", "a", "b"]
    assert edges_in(spec, ids=written("a\nb\nZoe\u0308\n", "ids.txt"))[1].samples == 3


def test_numbers_written_as_floats_are_found_among_the_ids():
    np.savetxt("e.txt", [[2, 0, 0.5], [1, 2, 0.25]])
    found, _ = edges_in("e.txt", ids=written("2\n1\n0\n", "ids.txt"))
    assert found == [("2", "0", 0.5), ("1", "2", 0.25)]


@pytest.mark.parametrize("dtype", [object, "S16", "S48"])
def test_numbering_agrees_with_a_dictionary(dtype):
    numbering, plain, rng = Numbering(), {}, np.random.default_rng(0)
    for size in (1, 700, 5000, 3, 20_000):
        names = [f"gene{i:06}" for i in rng.integers(15_000, size=size)]
        assert list(numbering.number(np.array(names, dtype))) == [
            plain.setdefault(n, len(plain)) for n in names
        ]
    assert numbering.names == list(plain)


@pytest.mark.parametrize(
    ("matrix", "role", "other"), [(D, "kernel", "distance"), (K, "distance", "kernel")]
)
def test_pairs_of_a_sample_with_itself_show_the_wrong_role(matrix, role, other):
    spec = layouts.edges(matrix, WORDS)
    assert f"use --as {other}" in edges_in(spec, role=role)[1].warnings[0]
    assert not edges_in(spec, role=other)[1].warnings


def test_named_edges_are_never_read_as_features():
    assert "add --layout edges" in refusal(layouts.edges(K, WORDS))


def test_minus_one_in_phylip_is_too_far():
    spec = written("3\na\nb -1.0\nc 2.0 3.0\n")
    with open_dataset([spec], ReadOptions("distance"), Budget()) as dataset:
        square = dataset.inputs[0].source.read(slice(1), slice(3), slice(3))[0]
    assert_array_equal(square[np.tril_indices(3, -1)], [np.inf, 2, 3])


@pytest.mark.parametrize("has_diagonal", [False, True])
@pytest.mark.parametrize("header", ["id", '"x"', "0"])
def test_a_header_among_the_ids_is_no_sample(header, has_diagonal):
    spec = text("k.txt", lower(POINTS @ POINTS.T, has_diagonal))
    assert read(spec, role="kernel", ids=text("ids.csv", zip([header, *WORDS])))[0].ids == WORDS


def test_one_id_too_many_does_not_take_a_diagonal_away():
    ids = text("ids.csv", zip(["strain", *WORDS]))
    assert "If the first is a header" in refusal(text("k.txt", lower(K, True)), ids=ids)


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize("samples", [40, 300])
def test_the_two_orders_of_a_vector_are_told_apart(samples, is_sorted):
    points, groups = blobs(samples)
    distances = squared_distances(points[np.argsort(groups)] if is_sorted else points)
    np.save("lower.npy", distances[np.tril_indices(samples, -1)])
    np.save("upper.npy", layouts.condensed(distances))
    assert "add --layout lower" in refusal("lower.npy", role="distance")
    assert_array_equal(
        read("lower.npy", role="distance", layout="lower")[1]["lower"], np.tril(distances)
    )
    assert_array_equal(read("upper.npy", role="distance")[1]["upper"], np.triu(distances))


def test_the_row_numbers_of_a_vector_are_no_ids():
    pd.Series(layouts.condensed(D)).to_csv("d.csv")
    dataset, values = read("d.csv", role="distance")
    assert_array_equal(values["d"], np.triu(D))
    assert dataset.ids is None


def test_a_phylip_row_may_wrap_to_a_line_of_one_value():
    distances = np.ceil(D[:15, :15]) / 2
    dataset, values = read(layouts.wrapped_phylip(distances), role="distance")
    assert dataset.samples == 15
    assert_array_equal(values["m"], distances)
