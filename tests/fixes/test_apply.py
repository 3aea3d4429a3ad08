import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchmemlint.edits.apply import FixError, apply_fixes, replace_file
from torchmemlint.edits.splice import splice_module
from torchmemlint.model.findings import Edit, Fix
from torchmemlint.sources.reading import decode_module


def fix(*edits):
    return Fix(True, "", tuple(Edit(*edit) for edit in edits))


def test_a_fix_that_touches_an_earlier_one_waits_whole():
    first, second, third = fix((1, 5, 1, 6, "b")), fix((2, 1, 2, 2, "q"), (1, 6, 1, 6, ".c")), fix((2, 5, 2, 6, "2"))
    assert apply_fixes("a.py", b"x = a\ny = 1\n", [first, second, third]) == (b"x = b\ny = 2\n", [first, third])


def test_one_fix_for_two_findings_is_made_once():
    shared = fix((1, 2, 1, 2, ".detach()"))
    assert apply_fixes("a.py", b"x\n", [shared, shared]) == (b"x.detach()\n", [shared, shared])


def test_a_fix_that_breaks_the_syntax_is_left_out():
    broken, sound = fix((1, 1, 1, 1, "(")), fix((2, 1, 2, 2, "z"))
    assert apply_fixes("a.py", b"x\ny\n", [broken, sound]) == (b"x\nz\n", [sound])
    with pytest.raises(FixError, match="would not parse"):
        apply_fixes("a.py", b"x\ny\n", [broken])


def test_two_removals_never_empty_a_block():
    removals = [fix((2, 1, 3, 1, "")), fix((4, 1, 5, 1, ""))]
    assert apply_fixes("a.py", b"if x:\n  a\n\n  b\n", removals)[0] == b"if x:\n\n  b\n"


def test_new_lines_end_like_the_line_that_is_edited():
    assert splice_module(b"a\nb\r\nc", [Edit(2, 1, 2, 1, "x\n"), Edit(3, 2, 3, 2, "\ny")]) == b"a\nx\r\nb\r\nc\r\ny"


def test_bytes_that_would_not_survive_a_round_trip_stay():
    before = b"# coding: cp932\ns = '\x87\x90\x83\x5c'; x\n"
    assert before.decode("cp932").encode("cp932") != before
    assert splice_module(before, [Edit(2, 12, 2, 12, ".y")]) == before.replace(b"; x", b"; x.y")


def test_a_fix_that_the_encoding_cannot_spell_is_refused():
    with pytest.raises(FixError, match="cannot be written in ascii"):
        splice_module(b"# coding: ascii\nx\n", [Edit(2, 1, 2, 1, "é")])


def test_a_file_that_changed_is_not_overwritten(tmp_path):
    path = tmp_path / "a.py"
    path.write_bytes(b"the user's newer text")
    with pytest.raises(FixError, match="changed during the run"):
        replace_file(path, b"older", b"fixed")
    assert path.read_bytes() == b"the user's newer text"


PIECES = st.lists(st.sampled_from(["a", "é", "語", "\t", "\f", "\x85", "\u2028", "\n", "\r\n", "\r "])).map("".join)


@given(before=PIECES, after=PIECES, codec=st.sampled_from(["utf-8", "utf-8-sig", "gb18030"]))
def test_an_insertion_changes_no_other_byte(before, after, codec):
    head = (("# coding: gb18030\n" if codec == "gb18030" else "") + before).encode(codec)
    tail = after.encode(codec.removesuffix("-sig"))
    lines = decode_module(head).split("\n")
    at = (len(lines), len(lines[-1]) + 1)
    assert splice_module(head + tail, [Edit(*at, *at, "NEW")]) == head + b"NEW" + tail
