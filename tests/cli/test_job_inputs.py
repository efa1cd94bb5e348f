"""How the files that people have are split into records. No test here loads a model."""

import json

import pytest

from microengine.cli.jobs.forms import guess_form
from microengine.cli.jobs.source import InputFile
from microengine.errors import InvalidInputError

CLEAN = 'id,prompt,label\na,"Hi, é",x\nb,"Say ""no""\nnow",y\n'
ROWS = [
    {"prompt": "Hi, é", "custom_id": "a", "columns": {"label": "x"}},
    {"prompt": 'Say "no"\nnow', "custom_id": "b", "columns": {"label": "y"}},
]
SEMICOLONS = 'ID;Prompt;label\na;Hi, é;x\nb;"Say ""no""\nnow";y\n'
SAVED = {
    "clean": CLEAN,
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "sep line": "sep=;\n" + SEMICOLONS,
    "title": "My prompts, week 2;;\n;;\n" + SEMICOLONS,
    "title that says prompt": "Prompt\n\n" + SEMICOLONS,
    "empty rows": "\n" + SEMICOLONS.replace("x\n", "x\n;;\n\n") + ";;\n\x1a",
    "empty columns": SEMICOLONS.replace("label\n", "label;;\n").replace("x\n", "x;;\n"),
    "joined": SEMICOLONS.replace("x\n", "x\n\ufeffID;Prompt;label\n"),
    "pasted": f"```csv\n{CLEAN}```\n",
    "typed": 'label, PROMPT, Custom_ID\nx, "Hi, é", a\ny, "Say ""no""\nnow", b',
}


@pytest.fixture
def read(tmp_path):
    def read(text, name="in.csv", encoding="utf-8", form="auto"):
        path = tmp_path / name
        path.write_bytes(text.encode(encoding))
        source = InputFile(path, form, guess_form)
        source.scan()
        return list(source.records(None))

    return read


def rows(records):
    assert [record.error for record in records] == [None] * len(records)
    return [json.loads(record.text) for record in records]


def prompts(records):
    return [row["prompt"] for row in rows(records)]


@pytest.mark.parametrize("kind", SAVED)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")]
)
def test_a_spreadsheets_file_gives_the_clean_files_records(read, kind, encoding, newline):
    records = read(SAVED[kind].replace("\n", newline), encoding=encoding)
    assert rows(records) == ROWS
    assert [record.id for record in records] == [record.id for record in read(CLEAN)]


def test_a_row_is_numbered_by_the_line_on_which_it_starts(read):
    assert [record.line for record in read('title\nprompt\n"a\nb"\n\nc\n')] == [3, 6]


@pytest.mark.parametrize("kind", ["clean", "tabs", "sep line"])
def test_a_header_shows_a_table_whatever_the_files_name(read, kind):
    assert rows(read(SAVED[kind], name="export.txt")) == ROWS


def test_the_format_can_be_given(read):
    assert rows(read(SAVED["title"], name="export", form="csv")) == ROWS
    assert [record.text for record in read("prompt\na,b\n", form="text")] == ["prompt", "a,b"]


def test_one_column_has_no_separator(read):
    records = read('Prompt\nBe quick, prompt, and kind\na;b\n"c, ""d"""\n"Hello" she said\n')
    assert prompts(records) == ["Be quick, prompt, and kind", "a;b", 'c, "d"', '"Hello" she said']


def test_tabs_need_no_quoting(read):
    assert prompts(read('id\tprompt\n1\t"Hello" she said\n', "in.tsv")) == ['"Hello" she said']


def test_a_long_cell_is_read(read):
    assert prompts(read("id,prompt\n1," + "x" * 200_000)) == ["x" * 200_000]


def test_no_cell_is_lost(read):
    (row,) = rows(read(",id,custom_id,prompt,note,note,last\n0,7,c,Hi,a,b\n"))
    columns = {"column 1": "0", "id": "7", "note": "a", "note (column 6)": "b", "last": ""}
    assert row == {"prompt": "Hi", "custom_id": "c", "columns": columns}


@pytest.mark.parametrize(
    ("row", "cause"),
    [("1,Hi, you", "3 cells"), ('1,"Hi" you', "closing quote"), ("1,", "empty"), ("1,é", "UTF-8")],
)
def test_an_ambiguous_row_fails_alone(read, row, cause):
    bad, good = read(f"id,prompt\n{row}\n2,fine\n", encoding="cp1252")
    assert cause in bad.error and bad.line == 2
    assert prompts([good]) == ["fine"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,question\n1,Hi\n", "no column named prompt"),
        ("prompt,Prompt\na,b\n", "more than one column named prompt"),
        ('id,prompt\n1,"Hi\n2,you\n', "line 2: a quote opens"),
        ('id\tprompt\n1\t"cut sho', "line 2: a quote opens"),
        ("id,prompt\n,\n", "no prompts"),
        ("", "no prompts"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read(text)


@pytest.mark.parametrize(
    "line",
    [
        '["Hello" she said]',
        '["Hello", she said]',
        '["Hello she said]',
        '["b", "a"] is to be sorted',
        '{"Hello" she said}',
        "Be quick, prompt, and kind",
        "sep=, is an argument of what?",
        "prompt",
    ],
)
def test_text_that_only_resembles_another_form_is_text(read, line):
    records = read(f"{line}\nnext\n", name="in.txt")
    assert [(record.text, record.is_json) for record in records] == [(line, False), ("next", False)]


@pytest.mark.parametrize("text", ['["a", "b"]', '[\n"a",\n"b"]', '{"prompt": oops}\n"b"'])
def test_json_is_known_whatever_the_files_name(read, text):
    assert [record.is_json for record in read(text, name="in.txt")] == [True, True]
