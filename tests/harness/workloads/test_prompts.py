import pytest

from harness.core.options import RunOptions
from harness.workloads.prompts import read_prompt
from harness.workloads.workload import make_workload
from reference import InputError

TEXT = "It was late.\n夜已经深了。\n"


def options(path):
    return RunOptions(prompt_file=str(path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_saved_prompt_gives_the_clean_tokens(tmp_path, monkeypatch, encoding, line_end):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "我的 prompt (1).txt").write_bytes(TEXT.replace("\n", line_end).encode(encoding))
    given = options("~/我的 prompt (1).txt")
    assert bytes(make_workload("rwkv7-text", read_prompt(given), given).prompt) == TEXT.encode()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (TEXT.encode("utf-16")[:-1], "starts as utf-16, but is cut off"),
        (TEXT.encode("utf-16-le"), "may be UTF-16"),
        (TEXT.encode("gbk"), "not UTF-8 at line 2.*GBK"),
        (rb"{\rtf1\ansi It was late.}", "rich text.*Make Plain Text"),
        (b"PK\x03\x04\x14\0", "a word processor's document"),
        (b"%PDF-1.7\n", "a PDF"),
        (b"\xef\xbb\xbf", "is empty"),
    ],
)
def test_any_other_file_is_refused_by_name(tmp_path, contents, message):
    (tmp_path / "p.txt").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_prompt(options(tmp_path / "p.txt"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_wide_encoding_with_its_mark_gives_the_same_text(tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes(("\ufeff" + TEXT.replace("\n", "\r\n")).encode(encoding))
    assert read_prompt(options(tmp_path / "p.txt")) == TEXT
