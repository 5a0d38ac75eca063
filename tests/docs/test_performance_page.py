"""Rerunning part of the benchmarks never credits a table to the wrong machine."""

from benchmarks import __main__ as bench

PAGE = """<!-- machine -->
old
<!-- end -->
<!-- first -->
| 1 |
<!-- end -->
<!-- second -->
| 2 |
<!-- end -->
"""


def test_each_table_keeps_the_machine_that_measured_it(tmp_path, monkeypatch):
    page = tmp_path / "performance.md"
    page.write_text(PAGE)
    monkeypatch.setattr(bench, "PAGE", page)
    monkeypatch.setattr(bench, "_machine", lambda: "new\n")
    monkeypatch.setattr(bench, "_table", lambda name: "| 3 |\n")
    note = "\nThis table is from another machine: "

    bench.main(["first"])
    assert page.read_text() == PAGE.replace("| 1 |\n", f"| 3 |\n{note}new\n")
    bench.main(["machine"])
    moved = PAGE.replace("old", "new").replace("| 1 |", "| 3 |")
    assert page.read_text() == moved.replace("| 2 |\n", f"| 2 |\n{note}old\n")
    bench.main([])
    assert page.read_text() == moved.replace("| 2 |", "| 3 |")
