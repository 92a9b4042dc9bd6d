import os
import re

import pytest

from earmark.agents.folder import MAX_FILE_BYTES, Folder
from earmark.orchestrator import SetupError


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def folder(root):
    return Folder(root)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())


def test_a_file_or_a_missing_path_is_not_a_folder(root):
    write(root / "a.txt", "")
    for path in (root / "a.txt", root / "missing"):
        with pytest.raises(SetupError, match="is not a folder"):
            Folder(path)


def test_search_ranks_lines_by_the_words_they_hold(root, folder):
    write(root / "a.txt", "A pump.\nNothing here.")
    write(root / "deep/b.txt", "Title\nThe HEAT Pump.")
    assert folder.search_files("heat pump?") == "deep/b.txt:2: The HEAT Pump.\na.txt:1: A pump."
    assert folder.search_files("boiler") == "No line matches."
    with pytest.raises(ValueError, match="no words"):
        folder.search_files(" ?! ")


def test_search_finds_a_word_however_its_accents_are_encoded(root, folder):
    write(root / "a.txt", "The cafe\u0301 pays.")
    assert folder.search_files("caf\u00e9").startswith("a.txt:1:")


def test_search_is_bounded_and_shows_the_match_in_a_long_line(root, folder):
    write(root / "a.txt", f"{'x' * 5000} needle {'y' * 5000}\n" * 100)
    lines = folder.search_files("needle").splitlines()
    assert len(lines) == 30 and all("needle" in line and len(line) < 320 for line in lines)


@pytest.mark.parametrize("width", [5, 900])
def test_following_the_pages_reads_every_line_once(root, folder, width):
    lines = [f"{number:0{width}}" for number in range(450)]
    write(root / "a.txt", "\n".join(lines))
    pages = [folder.read_file("a.txt")]
    while more := re.search(r"go on with line=(\d+)", pages[-1]):
        pages.append(folder.read_file("a.txt", int(more[1])))
    assert re.findall(r"^\d+: (.*)", "\n".join(pages), re.M) == lines
    assert len(pages) > 2 and max(map(len, pages)) < 18_000
    assert folder.read_file("a.txt", 451) == "It has 450 lines."


def test_very_long_line_is_marked_as_cut(root, folder):
    write(root / "a.json", "x" * 50_000)
    assert folder.read_file("a.json").endswith("[… the line goes on]")


def test_long_list_is_paged(root, folder):
    assert folder.list_files() == "There are no files."
    names = [f"{number:03}.txt" for number in range(250)]
    for name in names:
        write(root / name, "")
    *first, more = folder.list_files().splitlines()
    assert "skip=200" in more and first + folder.list_files(skip=200).splitlines() == names


@pytest.mark.parametrize("data", [b"caf\xc3\xa9\ntwo\n", b"\xef\xbb\xbfcaf\xc3\xa9\r\ntwo", b"caf\xc3\xa9\rtwo\r"])
def test_byte_order_mark_and_line_endings_change_nothing(root, folder, data):
    write(root / "a.txt", data)
    assert folder.read_file("a.txt") == "1: café\n2: two"


def test_unreadable_files_are_named_and_do_not_spoil_a_search(root, folder):
    write(root / "a.txt", "pump")
    write(root / "b.txt", "pump".encode("utf-16"))
    write(root / "c.txt", "pump")
    os.truncate(root / "c.txt", MAX_FILE_BYTES + 1)
    assert folder.search_files("pump") == "a.txt:1: pump\n[2 files were too large or not UTF-8 text, such as b.txt.]"
    for name, problem in [("b.txt", "not UTF-8"), ("c.txt", "larger than 32 MB")]:
        with pytest.raises(ValueError, match=problem):
            folder.read_file(name)


def test_nothing_outside_hidden_or_secret_is_seen(root, folder):
    outside = root.parent / "root-sibling/a.txt"
    private = [".env", ".git/config", "deep/.hidden", "server.KEY", "cert.pem", "prod.env"]
    for path in (outside, *(root / name for name in private)):
        write(path, "private")
    links = {"out.txt": outside, "out": outside.parent, "alias.txt": root / ".env", "loop": root / "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    os.mkfifo(root / "pipe")

    assert (folder.list_files(), folder.search_files("private")) == ("There are no files.", "No line matches.")
    for path in [*private, *links, "out/a.txt", "../root-sibling/a.txt", str(outside), "pipe", "deep", ""]:
        with pytest.raises(ValueError, match="There is no file"):
            folder.read_file(path)


def test_link_within_the_folder_is_followed(root, folder):
    write(root / "a.txt", "pump")
    (root / "b.txt").symlink_to(root / "a.txt")
    assert folder.read_file("b.txt") == "1: pump"


def test_folder_may_itself_be_hidden(root):
    write(root / ".notes/a.txt", "pump")
    assert Folder(root / ".notes").list_files() == "a.txt"
