import pytest
from helpers import small

from harness.core.options import RunOptions
from harness.workloads.prompts import read_prompt
from harness.workloads.tokenizers import choose_tokenizer
from reference import InputError

TEXT = "It was late, 夜が更けて 🌙\n\tand\x85 so\u2028on"


def model(vocab):
    return small("4", layers=1, width=4, vocab=vocab)


def test_bytes():
    tokenizer = choose_tokenizer(None, model(256))
    assert tokenizer.encode('"in') == [34, 105, 110]
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert tokenizer.decode([0xFF, 65]) == "\ufffdA"


def test_world_agrees_with_the_rwkv_package():
    import rwkv
    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    package = TRIE_TOKENIZER(f"{rwkv.__path__[0]}/rwkv_vocab_v20230424.txt")
    tokenizer = choose_tokenizer(None, model(65536))
    assert tokenizer.encode(TEXT) == package.encode(TEXT)
    assert tokenizer.decode([*tokenizer.encode(TEXT), 65535]) == TEXT + "<65535>"


def test_20b(checkpoints, monkeypatch):
    tokenizer = choose_tokenizer(str(checkpoints / "20B_tokenizer.json"), model(50304))
    assert tokenizer.encode("Hello world") == [12092, 1533]
    assert tokenizer.decode([12092, 50300, 1533]) == "Hello<50300> world"
    with pytest.raises(InputError, match=r"has 50,277 ids, but small has 65,536.*--tokenizer world"):
        choose_tokenizer(str(checkpoints / "20B_tokenizer.json"), model(65536))
    monkeypatch.chdir(checkpoints)
    assert choose_tokenizer(None, model(50277)).size == 50277


def test_a_missing_tokenizer_matters_only_if_asked_for():
    assert choose_tokenizer(None, model(50277)) is None
    with pytest.raises(InputError, match=r"20B_tokenizer\.json is not beside the model"):
        choose_tokenizer("20B", model(50277))


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "is empty"),
        (b'{"model": 1', "is not a tokenizer"),
        (b"1 'a' 1\n2 __import__('os') 2\n", "line 2"),
        (b"1 'a' 1\n2 {[]} 2\n", "line 2"),
        (b"1 'abc' 1\n", "line 1"),
        (b"\xff\xfe1\x00", "not UTF-8"),
    ],
)
def test_bad_tokenizer_files(tmp_path, contents, message):
    (tmp_path / "t").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        choose_tokenizer(str(tmp_path / "t"), model(256))


def from_file(path, contents):
    path.write_bytes(contents)
    return read_prompt(RunOptions(prompt_file=str(path)))


@pytest.mark.parametrize(
    "contents", [TEXT.encode(), TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode()]
)
def test_prompt_files_as_editors_save_them(tmp_path, contents):
    assert from_file(tmp_path / "my prompt.txt", contents) == TEXT


@pytest.mark.parametrize("contents", ["late".encode("utf-16-le"), "café".encode("cp1252")])
def test_other_encodings_are_refused_by_name(tmp_path, contents):
    with pytest.raises(InputError, match="Save it as UTF-8"):
        from_file(tmp_path / "p.txt", contents)
