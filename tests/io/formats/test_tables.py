"""Tables as people save them, for features and for labels."""

import csv
import io
import warnings
from pathlib import Path

import numcodecs
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from mkcf.errors import BudgetError, InputError, UsageError
from mkcf.io.dataset.labels import read_captions, read_labels
from mkcf.io.formats import text_table
from mkcf.io.ids import escape
from mkcf.memory import BASELINE, Budget
from mkcf.options import ReadOptions
from tests.helpers import DATA, needs_data, write_zarr
from tests.io import forms
from tests.io.forms import features, read, refusal, saved

VALUES = [[1.5, -2], [0.25, 40], [3, 5.5]]
CLEAN = "id,a,b\nx,1.5,-2\ny,0.25,40\nz,3,5.5\n"


def table(text, encoding="utf-8"):
    Path("t.csv").write_bytes(text.encode(encoding))
    return "t.csv"


SAME_AS_CLEAN = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,\n  \n"),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": 'id,a,b\nx,"1,5",-2\ny,"0,25",40\nz,3,"5,5"\n',
    "aligned": CLEAN.replace(",", "   "),
    "padded": CLEAN.replace(",", " , "),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": CLEAN.replace("\n", ",\n").replace("b,", "b"),
    "an empty column in front": "".join(f",{line}\n" for line in CLEAN.split()),
    "title": "Measurements, June 2024\n\n" + CLEAN,
    "padded titles": "Measurements,,\nExported:,2024-06-01,\n" + CLEAN,
    "Excel's sep=": "sep=;\n" + CLEAN.replace(",", ";"),
    "comment": "# made by hand\n" + CLEAN,
    "R": '"a" "b"\n"x" 1.5 -2\n"y" 0.25 40\n"z" 3 5.5\n',
    "R with tabs": CLEAN.removeprefix("id,").replace(",", "\t"),
    "pandas": CLEAN.removeprefix("id"),
    "pandas' numbered columns": CLEAN.replace("id,a,b", ",0,1"),
    "row numbers before the ids": ",who,a,b\n0,x,1.5,-2\n1,y,0.25,40\n2,z,3,5.5\n",
    "years": CLEAN.replace("id,a,b", "name,2019,2020"),
    "no header": CLEAN.removeprefix("id,a,b\n"),
    "ids last": "a,b,id\n1.5,-2,x\n0.25,40,y\n3,5.5,z\n",
    "other spellings": "id,a,b\nx,+15e-1,\u22122\ny,.25,4E1\nz,3.,5.50\n",
    "text and dates": "id,a,town,b,day\nx,1.5,U,-2,1.2.24\ny,0.25,U,40,1.2.24\nz,3,,5.5,3.2.24\n",
    "series matrix": '!Series_title,"A"\n!Sample_title,u,v\n'
    + CLEAN
    + "!series_matrix_table_end\n",
    "dates as days": "id,a,b,date\nx,1.5,-2,45362\ny,0.25,40,45363\nz,3,5.5,45362\n",
    "totals": CLEAN + "Total,4.75,43.5\n",
    "labels": "id,a,b,label\nx,1.5,-2,0\ny,0.25,40,1\nz,3,5.5,0\n",
}


@pytest.mark.parametrize("variant", SAME_AS_CLEAN)
def test_variants_of_a_table(variant):
    dataset, values = read(table(SAME_AS_CLEAN[variant]))
    assert_array_equal(values["t"], VALUES)
    assert dataset.ids == ["x", "y", "z"]
    assert bool(dataset.warnings) == (
        variant in ("totals", "labels", "text and dates", "dates as days")
    )


def test_the_interpretation_is_told():
    dataset, _ = read(table("Title\n" + SAME_AS_CLEAN["semicolons and decimal commas"]))
    assert dataset.notes[0] == (
        "t.csv: 3 samples x 2 features (table, float64, semicolon-separated, decimal commas, "
        "1 title line skipped, with a header, ids in column id)"
    )
    assert dataset.inputs[0].feature_names == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "is empty"),
        ("id,a,b\n", "no rows"),
        (CLEAN.replace("40", "NA"), "line 3, column b, has a missing value"),
        (CLEAN.replace("40", "inf"), "line 3, column b, has 'inf'"),
        (CLEAN.replace("40", "4_0"), "line 3, column b, has '4_0'"),
        (CLEAN.replace("40", "1e999"), "inf at row 1, column 1"),
        (CLEAN.replace("-2", "oops"), "line 2, column b, has 'oops'"),
        (CLEAN.replace("40", "40,7"), "line 3 has 4 fields"),
        (CLEAN.replace("z,3,5.5", "z,3"), "line 4 has 2 fields"),
        (CLEAN.replace("y", '"y'), "line 4 has 1 fields"),
        (CLEAN.replace("40", '"1,040"'), "decimals or thousands"),
        ("a\tb\n1,234\t5\n7\t8\n9\t1\n", "decimals or thousands"),
        ("x,1.5\ny,0.25,40\nz,3,5.5\nw,1,1\n", "line 1 has 2 fields"),
        (",2.5\n0.25,40\n3,5.5\n1,1\n", "line 1, column 1, has a missing value"),
        ("1,2x\n3,4\n5,6\n7,9\n", "--header or --no-header"),
        ("0,1,2\n5,3,4\n9,7,8\n2,1,1\n4,4,1\n", "--header or --no-header"),
        ("id,a,b\nx,1,$5\ny,2,$7\nz,3,$9\n", "line 2, column b, has '$5'"),
        ("id,a,b\nx,1,5%\ny,2,7%\nz,3,9%\n", "line 2, column b, has '5%'"),
        ("id,a,b\nx,1,\ny,2,\nz,3,\n", "line 2, column b, has a missing value (empty)"),
    ],
)
def test_ambiguous_or_broken_tables(text, words):
    assert words in refusal(table(text))


def test_columns_of_text_are_left_out_with_one_warning():
    (warning,) = read(table(SAME_AS_CLEAN["text and dates"]))[0].warnings
    assert warning.endswith("text, dates or categories: town, day.")


def test_empty_cells_are_passed_on_when_asked():
    dataset, values = read(table(CLEAN.replace("40", "") + "w,NA,\n"), missing="skip")
    assert_array_equal(values["t"], [[1.5, -2], [0.25, np.nan], [3, 5.5]])
    assert (dataset.ids, dataset.inputs[0].skips_missing) == (["x", "y", "z"], True)


@pytest.mark.parametrize("piece", [1, 23, 10**5])
@pytest.mark.parametrize("delimiter", [",", "\t", " "])
def test_any_cut_into_blocks_gives_what_the_csv_module_does(monkeypatch, piece, delimiter):
    monkeypatch.setattr(text_table, "PIECE", piece)
    odd = ["two\nlines", 'a "b"', f"a{delimiter}b", f"1{delimiter}2{delimiter}3\nx", "#", "é"]
    ids = [f"{odd[row // 5 % 6]}{row}" if row % 5 == 0 else f"s{row}" for row in range(90)]
    values = features(90, 3)
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    rows = ([name, *row] for name, row in zip(ids, values.tolist(), strict=True))
    writer.writerows([["id", "a", "b", "c"], *rows])
    dataset, found = read(table(text.getvalue()))
    assert_array_equal(found["t"], values)
    assert dataset.ids == ids
    line = text.getvalue().count("\n") + 1
    for last, words in [
        ("x 1 2\ny 1 2 3 4\n", f"line {line} has 3 fields"),
        ("x 1 2 3 4\n", f"line {line} has 5 fields"),
        ("x 1 nan 3\n", f"line {line}, column b, has a missing value"),
        ("x 1 4.o2 3\n", f"line {line}, column b, has '4.o2'"),
    ]:
        assert words in refusal(table(text.getvalue() + last.replace(" ", delimiter)))


def test_zstandard():
    content = numcodecs.Zstd().encode(CLEAN.encode())
    Path("t.zst").write_bytes(content)
    assert_array_equal(read("t.zst")[1]["t"], VALUES)
    Path("t.zst").write_bytes(content[:-3])
    assert "damaged" in refusal("t.zst")


@pytest.mark.parametrize("row", ["{family} s{i}", "0 {own}", "{own} {own}", "s{own} s{own}"])
def test_families_before_the_ids_are_no_feature(row):
    starts = [row.format(family=i % 7 + 20, i=i, own=9000 - 7 * i) for i in range(30)]
    dataset, values = read(table("".join(f"{start} 0.5 1.{len(start)}\n" for start in starts)))
    assert (dataset.ids, values["t"].shape) == ([start.split()[1] for start in starts], (30, 2))


def test_the_places_of_genes_are_no_samples():
    path = table(
        "Geneid,Chr,Start,End,Length,a,b\nx,c1,5,9,5,1,2\ny,c1,11,20,10,3,4\nz,c2,1,7,7,0,9\n"
    )
    assert read(path, transpose=True)[0].ids == ["a", "b"]
    dataset, _ = read(path, transpose=True, drop_columns=("Chr",))
    assert "column Start is read as a sample" in dataset.warnings[0]


def test_flags_settle_it():
    path = table("7!1!8!kind\n10!1.5!-2!u\n30!0.25!40!u\n20!3!5.5!é\n", "cp1252")
    flags = {"delimiter": "!", "header": True, "id_column": "7", "drop_columns": ("4",)}
    assert "--encoding" in refusal(path, **flags)
    dataset, values = read(path, encoding="cp1252", **flags)
    assert_array_equal(values["t"], VALUES)
    assert dataset.ids == ["10", "30", "20"]
    assert "which has id, a, b" in refusal(table(CLEAN), id_column="who")
    assert read("t.csv", id_column="ID", drop_columns=("B",), role="features")[1]["t"].shape == (
        3,
        1,
    )
    assert read(table("id,a\n1,2\n3,4\n5,7\n"), id_column="none")[1]["t"].shape == (3, 2)
    for wrong in ({"encoding": "klingon"}, {"delimiter": "ab"}):
        with pytest.raises(UsageError):
            read(path, **wrong)


@pytest.mark.parametrize("ids", [["007", "010", "3", "4", "9"], ["1", "2", "3", "4", "5"]])
def test_ids_that_look_like_numbers(ids):
    dataset, values = read(table("".join(f"{name},0.5,{name}.5\n" for name in ids)))
    assert (dataset.ids, values["t"].shape) == (ids, (5, 2))


def test_a_column_that_may_be_ids_gets_a_warning():
    dataset, _ = read(table("patient,a\n" + "".join(f"{7 * i},0.5\n" for i in range(30))))
    assert "--id-column" in dataset.warnings[0]


@pytest.mark.parametrize("family", ["0", "f"])
def test_plinks_individual_ids_are_no_feature(family):
    rows = "".join(f"{family}\t{9000 - 7 * i}\t0.{i}\t1\n" for i in range(30))
    dataset, values = read(table("#FID\tIID\tPC1\tPC2\n" + rows))
    assert (dataset.ids[0], values["t"].shape, dataset.warnings) == ("9000", (30, 2), ())


def test_whole_numbers_among_decimals_may_be_ids_in_any_column():
    dataset, _ = read(table("".join(f"0.{i},{7 * i},0.5\n" for i in range(30))))
    assert "column 2 is read as a feature, but looks like ids" in dataset.warnings[0]


def test_a_name_that_is_another_columns_number():
    path = table("x,1,y\n10,30,0.5\n11,29,0.7\n12,28,0.1\n")
    dataset, _ = read(path, id_column="1", header=True)
    assert dataset.ids == ["30", "29", "28"]
    assert "which is number 2. For column number 1, write '#1'" in dataset.warnings[0]
    dataset, _ = read(path, id_column="#1", header=True)
    assert (dataset.ids, dataset.warnings) == (["10", "11", "12"], ())


@pytest.mark.parametrize("name", ["gene", "Gene ID", "Hugo_Symbol", "ID_REF", "#OTU ID"])
def test_rows_that_are_named_like_features(name):
    path = table(CLEAN.replace("id", name))
    assert "--transpose" in read(path)[0].warnings[0]
    assert not read(path, id_column=name)[0].warnings
    dataset, values = read(path, transpose=True)
    assert_array_equal(values["t"].T, VALUES)
    assert (dataset.ids, dataset.inputs[0].feature_names) == (["a", "b"], ["x", "y", "z"])
    assert not dataset.warnings
    assert f"ids in the header, feature names in column {name}, transposed" in dataset.notes[0]


def test_samples_in_columns_may_be_numbered_and_have_totals_beside_them():
    dataset, _ = read(table("gene,205,101\nx,1,2\ny,3,4\nz,5,7\n"), transpose=True)
    assert (dataset.ids, dataset.inputs[0].feature_names) == (["205", "101"], ["x", "y", "z"])
    dataset, _ = read(table("gene,a,b,Total\nx,1,2,3\ny,3,4,7\n"), transpose=True)
    assert "column Total is read as a sample" in dataset.warnings[0]


def test_the_budget_named_for_wide_rows_is_enough_for_all_of_them():
    path = table("".join(",".join([f"{7**power}.5"] * 130_000) + "\n" for power in range(4)))
    with pytest.raises(BudgetError) as refused:
        read(path, limit=BASELINE)
    assert read(path, limit=refused.value.needed)[0].samples == 4


@given(
    values=st.integers(2, 5).flatmap(
        lambda width: st.lists(
            st.lists(st.floats(-1e9, 1e9), min_size=width, max_size=width), min_size=2, max_size=9
        )
    ),
    name=st.text('ab é,;"\n', min_size=1).map(str.strip),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    has_header=st.booleans(),
    has_ids=st.booleans(),
    decimal_commas=st.booleans(),
)
def test_any_table(values, name, delimiter, quoting, has_header, has_ids, decimal_commas):
    mark = "," if decimal_commas and delimiter == ";" else "."
    ids = [f"s{name}{i}" for i in range(len(values))]
    rows = [[repr(value).replace(".", mark) for value in row] for row in values]
    rows = [[one] * has_ids + row for one, row in zip(ids, rows, strict=True)]
    header = [f"v{i}" for i in range(len(rows[0]))]
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([header] * has_header + rows)
    dataset, found = read(table(text.getvalue()), role="features")
    assert_array_equal(found["t"], values)
    assert dataset.ids == (ids if has_ids else None)


def labels(spec, column=None, **options):
    found = read_labels(spec, ReadOptions(**options), column)
    values = [None if gap else v for v, gap in zip(found.values, found.missing, strict=True)]
    return found.ids and list(found.ids), values


IDS, WORDS = ["p", "q", "r", "s"], ["T cell", "B cell", "T cell", "B cell"]


@pytest.mark.parametrize(
    ("text", "ids", "values"),
    [
        ("1\n0\n1\n2\n", None, [1, 0, 1, 2]),
        ("1.000000000000000000e+00\n0.0\n1\n2.0\n", None, [1, 0, 1, 2]),
        ("1.1\n1.10\n1.1\n", None, ["1.1", "1.10", "1.1"]),
        ("1,0,1,2\n", None, [1, 0, 1, 2]),
        ("x\n1\n0\nNA\n2\n", None, [1, 0, None, 2]),
        ('label\n1\n""\n1\n', None, [1, None, 1]),
        ("\n".join(WORDS), None, WORDS),
        ("type 1\ntype 2\ntype 1\ntype 2\n", None, ["type 1", "type 2"] * 2),
        ("Our labels\ncell_type\n" + "\n".join(WORDS), None, WORDS),
        ("p,T cell\nq,B cell\nr,T cell\ns,B cell\n", IDS, WORDS),
        ("Title\nsample;kind\np;T cell\nq;B cell\nr;T cell\ns;B cell\n", IDS, WORDS),
        ('"x"\n"p" 1\n"q" 0\n"r" 1\n"s" 2\n', IDS, [1, 0, 1, 2]),
        (",0\np,1\nq,0\nr,\ns,2\n", IDS, [1, 0, None, 2]),
        ("p,\nq,0\nr,1\ns,1\n", IDS, [None, 0, 1, 1]),
        ("class,age,name\n1,30,p\n0,41,q\n1,30,r\n2,9,s\n", IDS, [1, 0, 1, 2]),
        ("id,g\np,1E+00\nq,0\nr,1\ns,2\nTotal,4\n", IDS, [1, 0, 1, 2]),
        ("Who,What\nid,g\np,1\nq,0\nr,1\ns,2\n", IDS, [1, 0, 1, 2]),
        ('"","x"\n"1",4\n"2",0\n"3",4\n', ["1", "2", "3"], [4, 0, 4]),
        (",id,g\n0,p,1\n1,q,0\n2,r,1\n3,s,2\n", IDS, [1, 0, 1, 2]),
        ("17 1\n5 0\n9 1\n", ["17", "5", "9"], [1, 0, 1]),
    ],
)
def test_label_tables(text, ids, values):
    assert labels(table(text)) == (ids, values)


def test_ambiguous_label_tables():
    with pytest.raises(InputError, match="--header or --no-header"):
        labels(table("fruit\napple\npear\napple\n"))
    assert labels("t.csv", header=True)[1] == ["apple", "pear", "apple"]
    with pytest.raises(InputError, match="a number except '#REF!'"):
        labels(table("id,g\np,1\nq,#REF!\nr,1\ns,2\n"))
    with pytest.raises(InputError, match="one of id, a, b with --column"):
        labels(table(CLEAN))
    assert labels("t.csv", "a") == (["x", "y", "z"], ["1.5", "0.25", "3"])


def test_captions_stay_as_they_are_written():
    titles = ["NA", "1.50", "On a,b"]
    path = table("key\ttitle\n" + "".join(map("{}\t{}\n".format, IDS, titles)))
    container = write_zarr("a.zarr", ids=np.array(IDS[:3], "T"), title=np.array(titles, "T"))
    for spec in (path, container):
        rows, texts = read_captions(f"{spec}::title", ReadOptions(), Budget())
        assert (rows.ids, texts) == (IDS[:3], titles)


def test_our_own_labels_keep_every_id():
    ids = ["=1+1", " padded ", "", "a\tb", "007", '"q"', "#", "a,b;c", "NA", "id", "C:\\new"]
    lines = [f"{escape(name)}\t{i % 2}\t0.5\n" for i, name in enumerate(ids)]
    path = table("id\tcluster\tconfidence\n" + "".join(lines))
    assert labels(path) == (ids, [i % 2 for i in range(len(ids))])


@pytest.mark.parametrize("path", ["a.h5ad", "a.zarr"])
def test_labels_in_anndata(path):
    columns = {
        "kind": pd.Categorical(["b", None, "a", "b"]),
        "count": pd.array([3, None, 1, 3], "Int64"),
        "score": [3, np.nan, 1, 3],
    }
    forms.annotated(features(4), path, obs=pd.DataFrame(columns, index=IDS))
    assert labels(f"{path}::obs/kind") == labels(path, "kind") == (IDS, ["b", None, "a", "b"])
    assert labels(f"{path}::obs", "count") == labels(path, "score") == (IDS, [3, None, 1, 3])
    with pytest.raises(InputError, match="count, kind, score"):
        labels(path)
    with pytest.raises(InputError, match="not a vector"):
        labels(f"{path}::X")


def test_labels_in_other_containers():
    y = np.array([2, 0, 2, 1])
    for spec in (
        saved("y.npy", np.save, y.astype(">i2")),
        saved("a.npz", np.savez, X=features(4), y=y),
        forms.mat5(X=features(4), Y=y[:, None]),
        forms.mat73("b.mat", X=features(4), Y=y[None] * 1.0) + "::Y",
    ):
        assert labels(spec) == (None, list(y))
    text = np.dtypes.StringDType()
    path = write_zarr("a.zarr", ids=np.array(IDS, text), y=np.array(WORDS, text))
    assert labels(path) == (IDS, WORDS)


@needs_data
@pytest.mark.parametrize(
    ("name", "column"), [("pbmc.h5ad", "bulk_labels"), ("anndata_0.7.8.h5ad", "obs_cat")]
)
def test_real_categoricals(name, column):
    path = DATA.parent / "files" / name
    with warnings.catch_warnings(action="ignore"):
        obs = forms.anndata.read_h5ad(path).obs
    assert labels(f"{path}::obs/{column}") == (list(obs.index), list(obs[column]))
