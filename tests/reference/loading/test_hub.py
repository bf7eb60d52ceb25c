"""Downloads, from a hub that these tests run on this machine."""

import hashlib
import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
from helpers import crosscheck, saved, small
from layouts import as_fla, as_transformers, blinkdl, save_folder, save_tokenizer

import reference
from harness.core.options import RunOptions
from harness.workloads.workload import load_model, make_workload
from reference import InputError
from reference.loading.sources import PILE
from reference.model import fingerprint

OPTIONS = RunOptions()


class Handler(BaseHTTPRequestHandler):
    """Serves each folder `owner/repo` under the server's root."""

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path).strip("/")
        hub.requests.append((self.command, path))
        if hub.failure == "drop":
            return
        repo, _, file = path.removeprefix("api/models/").partition("/resolve/")
        folder = hub.root / repo
        body, headers = b"{}", {"X-Repo-Commit": hub.commit}
        if hub.failure:
            status, headers["X-Error-Code"] = hub.failure
        elif not folder.is_dir():
            status, headers["X-Error-Code"] = 401, "RepoNotFound"
        elif not file:
            names = [item.relative_to(folder).as_posix() for item in folder.rglob("*") if item.is_file()]
            listing = {"id": repo, "sha": hub.commit, "siblings": [{"rfilename": name} for name in names]}
            listing |= {"private": False, "downloads": 0, "likes": 0, "tags": []}
            status, body = 200, json.dumps(listing).encode()
        elif (stored := folder / file.partition("/")[2]).is_file():
            status, body = 200, stored.read_bytes()
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def hub_modules():
    return [name for name in sys.modules if name.partition(".")[0] == "huggingface_hub"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """huggingface_hub reads its settings on import, so these tests import a copy of their own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, pytest.MonkeyPatch.context() as patch:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        server.home = tmp_path_factory.mktemp("home")
        for name in list(os.environ):
            if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        patch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("HF_HOME", str(server.home))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        patch.setenv("NO_PROXY", "*")
        for name in hub_modules():
            patch.delitem(sys.modules, name)
        from huggingface_hub import constants

        assert os.environ["HF_ENDPOINT"] == constants.ENDPOINT
        yield server
        server.shutdown()
        for name in hub_modules():
            del sys.modules[name]


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    shutil.rmtree(server.home, ignore_errors=True)
    server.root, server.requests, server.failure, server.commit = tmp_path / "served", [], None, "a" * 40
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    return server


def publish(hub, name, model=None):
    path = hub.root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(blinkdl(model or small("4")), path)
    return path.parent


def downloads(hub):
    return sorted(Path(path).name for method, path in hub.requests if method == "GET" and "/resolve/" in path)


def test_a_repository_gives_one_set_of_weights_and_its_tokenizer(hub):
    weights = as_transformers(blinkdl(small("4")))
    save_folder(hub.root / "me/model", weights, pickled=True)
    folder = save_folder(publish(hub, "me/model/original.pth"), weights, shards=2, model_type="rwkv")
    save_tokenizer(folder / "tokenizer.json", 100)
    (folder / "modeling_rwkv.py").touch()

    workload = make_workload("me/model", "w3 w4", OPTIONS)
    assert (workload.info.name, workload.info.preset, workload.prompt) == ("model", False, (3, 4))
    assert workload.info.fingerprint == fingerprint(small("4"))
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    assert downloads(hub) == ["config.json", *shards, "model.safetensors.index.json", "tokenizer.json"]

    hub.requests.clear()
    assert load_model(workload.source, 0).folder == Path(workload.source)
    assert hub.requests == []
    reference.load("me/model")
    assert downloads(hub) == []


def test_a_repository_with_several_checkpoints(hub):
    publish(hub, "me/many/a.pth")
    publish(hub, "me/many/old runs/b.pth", small("7"))
    with pytest.raises(InputError, match=r"2 checkpoints: a\.pth, old runs/b\.pth.*as in me/many/a\.pth"):
        reference.load("me/many")
    with pytest.raises(InputError, match=r"has no file aa\.pth\. Did you mean a\.pth"):
        reference.load("me/many/aa.pth")
    assert downloads(hub) == []
    model = reference.load("me/many/old runs/b.pth")
    assert (model.version, model.file.name, downloads(hub)) == ("7", "b.pth", ["b.pth"])


def test_the_ten_pile_names(hub):
    sizes = ("169m", "430m", "1b5", "3b", "7b", "14b")
    names = [f"rwkv-4-pile-{size}" for size in sizes] + [f"rwkv-4-pile-{size}:ctx4096" for size in sizes[2:]]
    assert sorted(PILE) == sorted(names)
    for seed, name in enumerate(names):
        repo, _, context = name.partition(":")
        assert PILE[name].lower().startswith(f"{repo}-")
        assert ("ctx4096" in PILE[name]) == bool(context)
        model = small("4", layers=1, seed=seed)
        publish(hub, f"BlinkDL/{repo}/{PILE[name]}", model)
        assert fingerprint(reference.load(name.upper())) == fingerprint(model)


def test_a_pile_name_gets_the_20b_tokenizer_and_then_needs_no_network(hub):
    publish(hub, f"BlinkDL/rwkv-4-pile-169m/{PILE['rwkv-4-pile-169m']}", small("4", 1, width=4, vocab=50277))
    with pytest.warns(UserWarning, match="20b tokenizer could not be fetched"):
        assert make_workload("rwkv-4-pile-169m", None, OPTIONS).tokenizer is None
    (hub.root / "EleutherAI/gpt-neox-20b").mkdir(parents=True)
    save_tokenizer(hub.root / "EleutherAI/gpt-neox-20b/tokenizer.json", 50277)
    assert make_workload("rwkv-4-pile-169m", "w50000", OPTIONS).prompt == (50000,)

    hub.requests.clear()
    workload = make_workload("rwkv-4-pile-169m", "w50000", OPTIONS)
    assert workload.prompt == (50000,)
    # A local file fetches nothing, not even its tokenizer.
    assert make_workload(workload.source, None, OPTIONS).tokenizer is None
    assert hub.requests == []


@pytest.mark.parametrize("repo", ["me/world", "fla-hub/rwkv7-0.1B-g1"])
def test_a_world_model_gets_its_vocabulary(hub, monkeypatch, repo):
    monkeypatch.setitem(sys.modules, "rwkv", None)
    publish(hub, "me/world/m.pth", small("4", 1, width=4, vocab=65536))
    (hub.root / repo).mkdir(parents=True, exist_ok=True)
    (hub.root / repo / "rwkv_vocab_v20230424.txt").write_text("1 'a' 1\n65529 'ab' 2\n")
    assert make_workload("me/world", "aab", OPTIONS).prompt == (1, 65529)


def go_offline(hub, monkeypatch, how):
    if how == "HF_HUB_OFFLINE":
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    else:
        hub.failure = how


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("drop", "cannot be reached.*You may be offline"),
        ("HF_HUB_OFFLINE", "HF_HUB_OFFLINE is set"),
        ((503, "Busy"), "answered with status 503"),
    ],
)
def test_offline(hub, monkeypatch, how, message):
    publish(hub, "me/one/m.pth")
    publish(hub, "me/other/m.pth")
    save_folder(hub.root / "me/fla", as_fla(blinkdl(small("7"))), shards=2)
    sources = ("me/one", "me/one/m.pth", "me/fla")
    online = [reference.load(source).name for source in sources]
    go_offline(hub, monkeypatch, how)
    for source, name in zip(sources, online, strict=True):
        with pytest.warns(UserWarning, match="the cached copy is used"):
            assert reference.load(source).name == name
    for source in ("me/other", "me/one/another.pth", "rwkv-4-pile-430m"):
        with pytest.raises(InputError, match=f"not in the hub's cache, and .*{message}"):
            reference.load(source)


def test_a_changed_file_is_fetched_again_and_older_downloads_still_work_offline(hub):
    publish(hub, "me/many/a.pth")
    publish(hub, "me/many/b.pth")
    reference.load("me/many/a.pth")
    reference.load("me/many/b.pth")
    hub.commit = "b" * 40
    publish(hub, "me/many/a.pth", small("7"))
    assert reference.load("me/many/a.pth").version == "7"
    hub.failure = "drop"
    with pytest.warns(UserWarning, match="cached"):
        assert [reference.load(f"me/many/{name}.pth").version for name in "ab"] == ["7", "4"]


def test_what_the_hub_refuses(hub):
    with pytest.raises(
        InputError, match=r"no file or folder 'me/absent' here.*no public me/absent.*HF_TOKEN"
    ):
        reference.load("me/absent")
    hub.failure = (403, "GatedRepo")
    with pytest.raises(InputError, match="me/gated is gated"):
        reference.load("me/gated")


def test_another_architecture_is_refused_before_its_weights_come(hub):
    save_folder(hub.root / "me/llama", {"w": torch.ones(2)}, model_type="llama")
    with pytest.raises(InputError, match="describes a 'llama' model"):
        reference.load("me/llama")
    assert downloads(hub) == ["config.json"]


def test_a_cache_that_cannot_be_written(hub):
    publish(hub, "me/one/m.pth")
    hub.home.mkdir(exist_ok=True)
    (hub.home / "hub").touch()
    with pytest.raises(InputError, match=r"cannot be saved in the hub's cache.*set HF_HOME"):
        reference.load("me/one")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("models/RWKV-Wrld", r"Did you mean RWKV-World\.pth"),
        ("models/absent/m.pth", "no folder models/absent"),
        ("modles/RWKV-World.pth", "no folder modles"),
        ("./me/model", "no folder me"),
        ("~/no such folder/model", "no folder"),
        ("a/b/c", "no folder a/b"),
        (Path("me/model"), "no folder me"),
        ("rwkv-4-pile-169m:ctx4096", "Did you mean rwkv-4-pile-"),
        ("https://hub.example/me/many/blob/main/a.pth?x=1", r"a web address.*give me/many/a\.pth\."),
    ],
)
def test_a_mistyped_path_does_not_go_to_the_hub(hub, source, message):
    Path("models").mkdir()
    Path("models/RWKV-World.pth").touch()
    with pytest.raises(InputError, match=message):
        reference.load(source)
    assert hub.requests == []


def test_a_path_that_exists_wins_but_a_folder_called_rwkv_hides_nothing(hub):
    publish(hub, "RWKV/model/m.pth")
    Path("RWKV").mkdir()
    assert reference.load("RWKV/model").version == "4"
    torch.save(blinkdl(small("7")), "RWKV/model.pth")
    assert reference.load("RWKV/model").version == "7"


@pytest.mark.slow
def test_a_run_shows_progress_and_its_worker_stays_off_the_network(hub):
    save_folder(
        hub.root / "me/fla", as_fla(blinkdl(small("7", vocab=256), torch.bfloat16)), model_type="rwkv7"
    )
    options = "--model me/fla --device cpu --dtype fp32 --checks layers,tokens --tokens 2 --out out"
    # huggingface_hub takes this to mean that bars are wanted without a terminal.
    done = crosscheck("run", *options.split(), cwd=".", env=os.environ | {"TQDM_POSITION": "-1"})
    assert done.returncode == 0, done.stdout + done.stderr
    assert "model.safetensors: 100%" in done.stderr
    assert saved(Path("out"))["runs"][0]["model"]["name"] == "fla"
    assert hub.requests.count(("GET", "api/models/me/fla")) == 1
