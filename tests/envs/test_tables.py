import json

import pyarrow
import pyarrow.parquet
import pytest

from arl_envs.errors import SetupError
from arl_envs.splits import held_out
from arl_envs.tables import read_table, tables_in

ROWS = [{"Problem": 'One, "two"\nthree é\u2028', " ANSWER": 14}, {"Problem": "b", " ANSWER": 0.00001}]
LINES = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
CSV = '\nProblem, ANSWER,\n"One, ""two""\nthree é\u2028",14,\n\n,,\nb,0.00001\n'
TEXTS = {
    "lines.jsonl": f"\n{LINES}\n \n",
    "lines.json": LINES,
    "list.JSON": json.dumps(ROWS, indent=1),
    "commas.csv": CSV,
    "semicolons.csv": CSV.replace(",", ";").replace("One;", "One,"),
    "tabs.tsv": CSV.replace(",", "\t").replace("One\t", "One,"),
    "bars.csv": CSV.replace(",", "|").replace("One|", "One,"),
    "all-quoted.csv": '"Problem";"ANSWER"\n"One, ""two""\nthree é\u2028";"14"\n"b";"0.00001"\n',
}


def check(path):
    got = [(row.text("problem"), row.text("answer")) for row in read_table(path)]
    assert got == [('One, "two"\nthree é\u2028', "14"), ("b", "0.00001")]


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_text_formats_give_the_same_rows(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(TEXTS[name], encoding=encoding, newline=newline)
    check(tmp_path / name)


def test_parquet_gives_the_same_rows(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*ROWS, {}]), tmp_path / "rows.parquet")
    check(tmp_path / "rows.parquet")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": 1\n{"a": 2}', ", line 3: the JSON is not valid"),
        ("a.jsonl", b'{"a": 1}\n7', ", line 2: a row must be a JSON object"),
        ("a.jsonl", b'{"a": 1, "A": 2}', ", line 1: two columns are named a"),
        ("a.jsonl", b'{"a": 1}\r\n{"a": NaN, "b": 1}', ", line 2: a is missing or empty"),
        ("a.jsonl", b'{"a": [1]}', ", line 1: a is [1], but must be text"),
        ("a.json", b'[\n{"a": 1}\n{"a": 2}]', ", line 3: the JSON is not valid"),
        ("a.json", b'[\n{"a":\n1} ,\n{"b": 2}]', ", row 2: a is missing"),
        ("a.json", b'{\n"a": 1\n}\n{\n"a": 2\n}', ", line 1: the JSON is not valid"),
        ("a.csv", b'a,b\n"1\n2",3\n4,5,6', ", line 4: the row has 3 cells"),
        ("a.csv", b'a,b\n1,"2\n3,4\n', ", line 2: the CSV is not valid"),
        ("a.csv", b"a\n1\n\xe9\n", ", line 3: the text is not UTF-8"),
        ("a.csv", "a\n1\n".encode("utf-16"), ", line 1: the text is not UTF-8. Save it as UTF-8."),
        ("a.csv", "a\n1\n".encode("utf-16-le"), " holds NUL bytes, as a UTF-16 file does"),
        ("a.csv", b"a,b\n", " has no rows"),
        ("a.json", b"", " has no rows"),
        ("a.parquet", b"a,b\n1,2\n3,4\n", " is not a valid Parquet file"),
        ("a.xlsx", b"", " is in an unknown format"),
        ("a.csv", None, " cannot be read"),
    ],
)
def test_errors_name_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError) as caught:
        [row.text("a") for row in read_table(tmp_path / name)]
    assert f"{tmp_path / name}{message}" in str(caught.value)


def test_the_cells_do_not_decide_the_delimiter(tmp_path):
    (tmp_path / "one.csv").write_text("a\n1;2\n3;4\n")
    assert [row.text("a") for row in read_table(tmp_path / "one.csv")] == ["1;2", "3;4"]
    (tmp_path / "two.csv").write_text("a;b\n1,2,3;4,5\n")
    assert [row.cells for row in read_table(tmp_path / "two.csv")] == [{"a": "1,2,3", "b": "4,5"}]


def test_long_cells_and_lists_in_csv(tmp_path):
    (tmp_path / "a.csv").write_text(f'long,list\n{"x" * 200_000},"[""a"", 1]"')
    (row,) = read_table(tmp_path / "a.csv")
    assert (len(row.text("long")), row.items("list"), row.items("absent")) == (200_000, ["a", 1], [])
    with pytest.raises(SetupError, match="must be a JSON list"):
        row.items("long")


def test_a_folders_tables(tmp_path):
    for name in ("Train.CSV", "._Train.CSV", "notes.txt"):
        (tmp_path / name).touch()
    assert tables_in(tmp_path) == {"train": tmp_path / "Train.CSV"}
    (tmp_path / "train.json").touch()
    with pytest.raises(SetupError, match="has both"):
        tables_in(tmp_path)


def test_a_fifth_is_held_out_in_any_order(tmp_path):
    keys = list(map(str, range(50)))
    assert len(held_out(keys, tmp_path)) == 10
    assert held_out(keys, tmp_path) == held_out(keys[::-1] * 2, tmp_path)
    assert len(held_out("ab", tmp_path)) == 1
    with pytest.raises(SetupError, match="has one task"):
        held_out("aa", tmp_path)
