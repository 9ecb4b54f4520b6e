import pytest

import fmc_utils as fmc
from fmc_utils.utils.file_tables import CLASS_INDEX, POSITIVE_NUMBER, read_file_table

CLEAN = "file,r,g,b\nNA,0.5,1.25,2\n001,1.234,1500,0.75\n"
EXPECTED = {"001": (1.234, 1500, 0.75), "NA": (0.5, 1.25, 2)}


@pytest.fixture
def read_table(tmp_path):
    for name in "NA", "001", "-a.png", "café.png", "#1.png":
        (tmp_path / name).touch()

    def read_content(content, columns=("r", "g", "b"), constraint=POSITIVE_NUMBER):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_file_table(path, columns, constraint)

    return read_content


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " | "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1500", "1.500"),
        CLEAN.replace(",", ";").replace("1500", "1\u202f500"),
        CLEAN.replace("1500", '"1,500"'),
        CLEAN.replace("1500", "1.5E+03"),
        CLEAN.replace("0.5", ' "0,5" ').replace("1.234", "1.2340"),
        CLEAN.replace("001", '="001"'),
        CLEAN.replace("NA", ".\\NA"),
        CLEAN.replace("\n", ",,\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("file,r,g,b", "# File , R,G,B"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        'Illuminants; measured, "by camera\n\n' + CLEAN + ",,,\n# comment\n",
        ("\ufeff" + CLEAN) * 2,
        ',b,g,r,file,note\n0,2,1.25,0.5,NA,"two\nlines"\n1,0.75,1500,1.234,001\n',
    ],
)
def test_variants_give_the_clean_result(read_table, text):
    assert list(read_table(text).items()) == list(EXPECTED.items())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        *(
            (CLEAN.replace("0.75", value), f"line 3: b must be a positive, finite.*'{value}'")
            for value in ("inf", "-inf", "NaN", "1e999", "0", "-1", "n/a", "1_0", "75%")
        ),
        ("file;r;g;b\nNA;1,234;987;900\n", "line 2: r is ambiguous: '1,234' may be 1.234 or 1234"),
        ("file;r;g;b\nNA;987;1.234;900\n", "line 2: g is ambiguous: '1.234'"),
        (CLEAN.replace(".", ","), "line 2: .* has 6 cells, but the header has 4"),
        (CLEAN.replace("1500", ""), "line 3: .* without a g"),
        (CLEAN.replace("NA", '"NA'), "line 2: invalid quoting"),
        (CLEAN + "NA,1,1,1\n", "lines 2 and 4: the rows disagree on 'NA'"),
        ("file,r,g,b,b\nNA,1,1,1,2\n", "line 2: the columns named b disagree"),
        ("Title\nfile,r,g,blue\n", "Line 2, 'file,r,g,blue', lacks b"),
        ("file,r,g,b\n", "no rows"),
        ("", "header"),
        (CLEAN.replace("001", "é").encode("cp1252"), "line 3: byte 0xe9 is not valid UTF-8"),
    ],
)
def test_errors_name_the_line_and_the_value(read_table, content, message):
    with pytest.raises(ValueError, match=message):
        read_table(content)


def test_fixed_decimals_are_not_ambiguous(read_table):
    assert read_table("file;r;g;b\nNA;1,234;1,000;2,500\n") == {"NA": (1.234, 1, 2.5)}


def test_file_names_are_resolved(read_table):
    table = read_table("file\n'-a.png\n#1.png\ncafe\u0301.png\n", ())
    assert len(table) == 3
    assert {"-a.png", "#1.png"} < table.keys()


@pytest.mark.parametrize("value", ["954.5", "-1", "banana"])
def test_index_must_be_a_non_negative_integer(read_table, value):
    with pytest.raises(ValueError, match=f"line 2: class_index must be .*'{value}'"):
        read_table(f"file,class_index\nNA,{value}\n", ["class_index"], CLASS_INDEX)


@pytest.mark.parametrize("value", ["954", "954.0", "954,00", "9.54e2"])
def test_labelled_objects_reads_spreadsheet_export(tmp_path, value):
    directory = tmp_path / "objects"
    directory.mkdir()
    (directory / "a.glb").touch()
    (directory / "objects.csv").write_text(f"Objects\nFile;Class index\na.glb;{value}\n")
    (asset,) = fmc.labelled_objects(tmp_path)
    assert repr(asset.label) == "954"
