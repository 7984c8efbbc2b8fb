"""`datasets.fetch`, against a server on loopback. No test holds a publisher's address when it fetches."""

import hashlib
import io
import re
import stat
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from arl_envs.datasets import download, fetch, sources
from arl_envs.errors import SetupError
from arl_envs.registry import BUILTIN


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        status, headers, body = self.server.replies.get(self.path, (404, {}, b""))
        if status is None:
            self.server.released.wait(10)
            return
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return buffer.getvalue()


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def members(source):
    return {f"{source.root}/{entry}/000.txt".lstrip("/"): f"in {entry}" for entry in source.unpacks}


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """Every shipped source, with its address and digest changed to those of a stand-in."""
    monkeypatch.setenv("ARL_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "*")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.replies, server.requests, server.released = {}, [], threading.Event()

    def stand_in(source):
        body = zipped(members(source)) if source.unpacks else f"in {source.file}".encode()
        server.replies[f"/{source.file}"] = 200, {}, body
        url = f"http://127.0.0.1:{server.server_port}/{source.file}"
        return replace(source, url=url, sha256=source.sha256 and hashlib.sha256(body).hexdigest())

    local = {name: replace(data, sources=tuple(map(stand_in, data.sources))) for name, data in sources.DATASETS.items()}
    monkeypatch.setattr(download, "DATASETS", local)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


BOXOBAN = sources.DATASETS["sokoban"].sources[0]


def test_every_environment_is_covered_and_every_source_is_checked():
    assert sorted([*sources.DATASETS, *sources.NO_DATA]) == sorted(BUILTIN)
    for data in sources.DATASETS.values():
        for source in data.sources:
            assert source.url.startswith("https://")
            assert re.fullmatch("[0-9a-f]{64}", source.sha256) if source.sha256 else source.unpacks


@pytest.mark.parametrize(
    ("name", "files", "check"),
    [
        ("alfworld", ["json_2.1.1/000.txt"], "SHA-256"),
        ("webshop", ["items_human_ins.json", "items_ins_v2_1000.json", "items_shuffle_1000.json"], "SHA-256"),
        ("sokoban", ["hard/000.txt", "medium/000.txt", "unfiltered/000.txt"], "CRC-32"),
        ("math", ["test.jsonl", "train.jsonl"], "SHA-256"),
        ("swegym", ["instances.parquet"], "SHA-256"),
    ],
)
def test_fetch_gives_the_layout_names_its_check_and_downloads_once(name, files, check, server, tmp_path, capsys):
    folder = fetch(name)
    assert folder == tmp_path / "home" / name
    assert tree(folder) == {file: f"in {file.split('/')[0]}" for file in files}
    assert not (folder / ".partial").exists()
    output = capsys.readouterr()
    assert re.search(f"checked against .*{check}", output.out)
    assert "100%" in output.err  # a full bar
    server.requests.clear()
    assert fetch(name) == folder
    assert not server.requests
    assert "already there" in capsys.readouterr().out


@pytest.mark.parametrize("name", sources.NO_DATA)
def test_a_generated_environment_needs_no_data(name, capsys):
    assert not fetch(name).exists()
    assert f"{name} needs no data" in capsys.readouterr().out


def test_a_wrong_name_or_folder_is_refused(tmp_path):
    with pytest.raises(SetupError, match=r"no built-in environment 'webshp'.*webshop"):
        fetch("webshp")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(SetupError, match="Cannot put the data of math in"):
        fetch("math", tmp_path / "file")


def test_a_redirect_and_an_unknown_length_work(server):
    server.replies["/moved"] = 200, {"Content-Length": None}, b"in instances.parquet"
    server.replies["/instances.parquet"] = 302, {"Location": "/moved", "Content-Type": "text/html"}, b""
    assert tree(fetch("swegym")) == {"instances.parquet": "in instances.parquet"}


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, {}, b"other bytes"), "has the SHA-256 [0-9a-f]{64}, but should have"),
        ((200, {"Content-Length": 99}, b"in test"), "7 bytes read, 92 more expected"),
        ((200, {"Content-Type": "text/html; charset=utf-8"}, b"<p>Sign in"), "login"),
        ((403, {}, b""), "403"),
        ((None, {}, b""), "timed out"),
    ],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_save_where(reply, cause, server, tmp_path, monkeypatch):
    if reply[0] is None:
        monkeypatch.setattr(download, "TIMEOUT", 0.5)
    server.replies["/test.jsonl"] = reply  # the second of two files
    with pytest.raises(SetupError, match=cause) as caught:
        fetch("math", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    for source in download.DATASETS["math"].sources:
        assert f"{source.url}\n    as {tmp_path / 'out' / source.file}" in str(caught.value)


@pytest.mark.parametrize("name", ["alfworld", "math"])
def test_files_saved_by_hand_are_checked_and_used(name, server, tmp_path):
    folder, wanted = tmp_path / "out", download.DATASETS[name].sources
    folder.mkdir()
    (folder / wanted[0].file).write_text("mine")
    with pytest.raises(SetupError, match=r"has the SHA-256 .* Move it away"):
        fetch(name, folder)
    assert tree(folder) == {wanted[0].file: "mine"}
    for source in wanted:
        (folder / source.file).write_bytes(server.replies[f"/{source.file}"][2])
    fetch(name, str(folder))
    assert all((folder / entry).exists() for source in wanted for entry in source.entries)
    assert not server.requests


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (zipped(members(BOXOBAN)).replace(b"in hard", b"in herd"), "Bad CRC-32"),
        (zipped(members(BOXOBAN))[:-30], "damaged zip"),
        (zipped(members(BOXOBAN) | {"../../../escaped": ""}), "leaves its folder"),
        (zipped({"README.md": ""}), "has no folder .*unfiltered"),
    ],
    ids=["crc", "cut", "path", "layout"],
)
def test_a_bad_zip_is_refused(body, cause, server, tmp_path):
    server.replies[f"/{BOXOBAN.file}"] = 200, {}, body
    with pytest.raises(SetupError, match=cause):
        fetch("sokoban", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_a_link_in_a_zip_is_not_made(server, tmp_path):
    link = zipfile.ZipInfo(f"{BOXOBAN.root}/link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    server.replies[f"/{BOXOBAN.file}"] = 200, {}, zipped(members(BOXOBAN) | {link: str(tmp_path)})
    assert stat.S_ISREG((fetch("sokoban") / "link").lstat().st_mode)


def test_a_killed_run_is_completed_and_the_users_files_stay(tmp_path):
    folder = tmp_path / "out"
    for name in (".partial/half.zip", "hard/mine.txt"):
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("old")
    assert sorted(tree(fetch("sokoban", folder))) == ["hard/mine.txt", "medium/000.txt", "unfiltered/000.txt"]


def test_two_fetches_at_once_download_once(server):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(fetch, ["math", "math"])
    assert first == second
    assert sorted(server.requests) == ["/test.jsonl", "/train.jsonl"]
