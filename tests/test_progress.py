from batchage import progress


def test_a_line_is_printed_before_anything_is_done(monkeypatch, capsys):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", -1)
    with progress.Progress(total=2000, unit="file") as shown:
        shown.advance(0)
    assert capsys.readouterr().err == "0 of 2,000 files, 0.0/s, ? left\n"
