from pscluster.worker.tools.terminal import table


def test_columns_are_aligned_by_their_width_on_the_screen():
    rows = [("NAME", "STEP", "NOTE"), ("名前の長い", 5, ""), ("b", 12345, "x")]
    assert table(rows, right=[1]).split("\n") == [
        "NAME         STEP  NOTE",
        "名前の長い      5",
        "b           12345  x",
    ]


def test_a_users_text_stays_text(monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "20")
    name = "[bold]a[/bold] [/oops] :smile: http://x 'y' " + "z" * 500
    assert table([(name, "\x1b[2J\nb")]) == f"{name}  ?[2J b"
