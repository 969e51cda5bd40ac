from promises import surface


def test_every_promised_name_flag_and_argument_is_still_there():
    assert sorted(surface.promised() - surface.current()) == []


def test_nothing_becomes_public_unnoticed():
    added = sorted(surface.current() - surface.promised())
    assert added == [], "make these private, or promise them with `python tests/promises/surface.py`"
