import dataclasses
import json
import re
import shutil

import pytest

from maskdecode.agent import Plan, Variation, Workspace
from maskdecode.agent import workspace as workspace_module
from maskdecode.agent.observations import as_text
from maskdecode.errors import MaskdecodeError

AWKWARD = "\ufeffline\r\nbare\rnul\0 é 😀 {result} \n" * 20


def saved_path(notice):
    return re.search(r"the path is (\S+)\]", notice)[1]


def test_a_long_result_is_saved_and_read_back_exactly(tmp_path):
    workspace = Workspace(tmp_path / "new" / "folder", limit=50, preview=10)
    assert workspace.shorten("x" * 50) == "x" * 50
    notice = workspace.shorten(AWKWARD)
    path = saved_path(notice)
    assert notice.startswith(AWKWARD[:10] + "\n[")
    assert (workspace.folder / path).read_bytes() == AWKWARD.encode()
    assert "".join(workspace.read_saved(path, start, 7) for start in range(0, len(AWKWARD), 7)) == AWKWARD
    assert workspace.read_saved(path, 3, 10**9) == workspace.read_saved(path, 3) == AWKWARD[3:53]


def test_a_later_run_overwrites_nothing(tmp_path):
    paths = [saved_path(Workspace(tmp_path, limit=1).shorten(text)) for text in ("first", "second")]
    assert [(tmp_path / path).read_text() for path in paths] == ["first", "second"]


def test_reading_stays_inside_the_folder(tmp_path):
    workspace = Workspace(tmp_path / "work")
    outside = tmp_path / "work-other" / "note.txt"
    outside.parent.mkdir()
    outside.write_text("private")
    (workspace.folder / "file-link").symlink_to(outside)
    (workspace.folder / "folder-link").symlink_to(outside.parent)
    for path in ("../work-other/note.txt", str(outside), "file-link", "folder-link/note.txt"):
        with pytest.raises(MaskdecodeError, match="outside the workspace"):
            workspace.read_saved(path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("missing.txt",), "no file"),
        (("",), "no file"),
        (("x" * 5000,), "no file"),
        (("a\0",), "not a path"),
        ((1,), "not a path"),
        (("image.png",), "not UTF-8"),
        (("result-1.txt", -1), "start takes"),
        (("result-1.txt", 0, 0), "length takes"),
        (("result-1.txt", 99), "only 5 characters"),
    ],
)
def test_a_bad_read_says_what_to_change(tmp_path, arguments, message):
    workspace = Workspace(tmp_path, limit=1)
    workspace.shorten("hello")
    (tmp_path / "image.png").write_bytes(b"\x89PNG")
    with pytest.raises(MaskdecodeError, match=message):
        workspace.read_saved(*arguments)


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(MaskdecodeError, match="as a folder"):
        Workspace(tmp_path / "file")
    with pytest.raises(MaskdecodeError, match="folder's path"):
        Workspace(None)


def test_lone_surrogates_are_saved_as_escapes(tmp_path):
    workspace, plan = Workspace(tmp_path, limit=6), Plan(tmp_path)
    assert workspace.read_saved(saved_path(workspace.shorten("\udc80" * 9))) == "\\udc80"
    plan.update_plan("\udc80")
    assert plan.recite().endswith("\\udc80")


def test_the_plan_is_the_file_as_it_is_now(tmp_path):
    plan = Plan(tmp_path)
    assert plan.recite() == ""
    plan.update_plan("- [ ] café")
    assert (tmp_path / "todo.md").read_text(encoding="utf-8") == "- [ ] café"
    plan.path.write_bytes(b"\xef\xbb\xbf- [x] a\r\n- [ ] b\r\n")
    assert plan.recite() == "Your current plan (todo.md):\n- [x] a\n- [ ] b"
    plan.path.write_bytes("- [ ] b".encode("utf-16"))
    with pytest.raises(MaskdecodeError, match="not UTF-8"):
        plan.recite()


def test_variation_is_seeded_and_keeps_the_content():
    def laid_out(seed):
        variation = Variation(seed)
        return [variation.lay_out("tool{0}", AWKWARD) for _ in range(20)]

    assert laid_out(1) == laid_out(1) != laid_out(2)
    assert all(AWKWARD in text for text in laid_out(1))
    assert len(set(laid_out(1))) > 3


def test_any_result_becomes_text():
    point = dataclasses.make_dataclass("Point", ["x"])(1)
    assert json.loads(as_text([point, {"b", "a"}, None])) == [{"x": 1}, ["a", "b"], None]
    assert as_text(KeyError("k")) == "KeyError: 'k'"
    assert as_text(b"\xc3\xa9\xff") == "é\\xff"
    assert as_text("bad\udc80name") == "bad\\udc80name"
    assert as_text({(1, 2): 3}) == "{(1, 2): 3}"
    assert as_text(bytearray(b"a")) == "a"
    assert "cannot be written out" in as_text(10**5000)


def test_a_loop_of_links_hides_no_way_out(tmp_path):
    workspace, plan = Workspace(tmp_path / "work"), Plan(tmp_path / "work")
    outside = tmp_path / "note.txt"
    outside.write_text("private")
    for name, target in [("out", "../note.txt"), ("loop", "loop"), ("todo.md", "../note.txt")]:
        (workspace.folder / name).symlink_to(target)
    with pytest.raises(MaskdecodeError, match="no file"):
        workspace.read_saved("loop/../out")
    for use in (plan.recite, lambda: plan.update_plan("mine")):
        with pytest.raises(MaskdecodeError, match="is a link"):
            use()
    assert outside.read_text() == "private"


def test_a_read_decodes_only_the_part_around_it(tmp_path, monkeypatch):
    text, asked = AWKWARD * 1000, []
    saver, reader = Workspace(tmp_path, limit=50), Workspace(tmp_path, limit=50)
    path, read = saved_path(saver.shorten(text)), workspace_module._characters
    for start in (len(text), 0, 16_383, 16_384, 16_385, 300_000, len(text) - 7):
        assert reader.read_saved(path, start) == text[start : start + 50]
    with pytest.raises(MaskdecodeError, match=f"only {len(text)} characters"):
        reader.read_saved(path, 10**30)
    monkeypatch.setattr(
        workspace_module, "_characters", lambda *given: asked.append(given[2]) or read(*given)
    )
    assert saver.read_saved(path, 500_000) == reader.read_saved(path, 500_000) == text[500_000:500_050]
    assert len(asked) == 2 and max(asked) < 17_000
    (tmp_path / path).write_text("é" * 600_000, encoding="utf-8")
    assert saver.read_saved(path, 500_000) == "é" * 50


def test_saving_tries_each_name_once(tmp_path, monkeypatch):
    workspace, tried = Workspace(tmp_path, limit=1), []
    monkeypatch.setattr(workspace_module, "open", lambda *given: tried.append(given) or open(*given), False)  # noqa: SIM115
    for _ in range(30):
        workspace.shorten("long")
    assert len(tried) == 30


def test_a_deleted_folder_is_made_again(tmp_path):
    workspace, plan = Workspace(tmp_path / "a", limit=4), Plan(tmp_path / "b")
    first = saved_path(workspace.shorten("first"))
    shutil.rmtree(tmp_path)
    assert workspace.read_saved(saved_path(workspace.shorten("second"))) == "seco"
    with pytest.raises(MaskdecodeError, match="no file"):
        workspace.read_saved(first)
    plan.update_plan("again")
    assert plan.recite().endswith("again")
