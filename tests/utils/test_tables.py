import csv
import io

from vitkiln.utils.tables import to_csv


def test_control_characters_stay_inside_their_cell():
    text = to_csv(["file", "n"], [["a\rb", 1], ["a\n=b", 2], ["a\x0b\x00\u2028b", 3]])
    assert list(csv.reader(io.StringIO(text, newline="")))[1:] == [
        ["a\rb", "1"],
        ["a\n=b", "2"],
        [r"a\x0b\x00\u2028b", "3"],
    ]
