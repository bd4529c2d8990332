"""Bundles at URLs, against servers that the tests start on loopback."""

import contextlib
import functools
import hashlib
import http.server
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import boto3
import fsspec
import pytest
from moto.server import ThreadedMotoServer

import autolayout
from autolayout.engine.store.bundles import format, merging
from autolayout.engine.store.records import entry_of
from autolayout.support.files import locations
from tests.engine.store.samples import one_warning, plan, spec, store, write_bundle


class Handler(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        if "broken" in self.path:
            return self.send_error(500)
        return super().send_head()

    def do_PUT(self):
        with open(self.translate_path(self.path), "wb") as file:
            file.write(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(201)
        self.end_headers()

    def log_message(self, *arguments):
        pass


class Proxy(Handler):
    """Answers for any server from a folder of its own."""

    def translate_path(self, path):
        return super().translate_path(urlsplit(path).path)


class Conditional(Handler):
    """Gives versions, and honours the conditions of a write."""

    def tag(self):
        path = Path(self.translate_path(self.path))
        return f'"{hashlib.sha256(path.read_bytes()).hexdigest()}"' if path.exists() else None

    def end_headers(self):
        if tag := self.tag():
            self.send_header("ETag", tag)
        super().end_headers()

    def do_PUT(self):
        tag = self.tag()
        if self.headers.get("If-Match", tag) != tag or (tag and "If-None-Match" in self.headers):
            self.rfile.read(int(self.headers["Content-Length"]))
            return self.send_error(412)
        return super().do_PUT()


class RefusingConditions(Conditional):
    def do_PUT(self):
        if "If-Match" in self.headers or "If-None-Match" in self.headers:
            self.rfile.read(int(self.headers["Content-Length"]))
            return self.send_error(501)
        return super().do_PUT()


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(locations, "SETTLING_SECONDS", 0.0)


@contextlib.contextmanager
def serving(kind, folder):
    handler = functools.partial(kind, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def web(tmp_path):
    with serving(Handler, tmp_path) as url:
        yield url


@pytest.fixture
def proxied(tmp_path, monkeypatch):
    """The folder that `http_proxy` serves."""
    (folder := tmp_path / "proxied").mkdir()
    monkeypatch.delenv("NO_PROXY")
    monkeypatch.delenv("no_proxy")
    with serving(Proxy, folder) as url:
        monkeypatch.setenv("http_proxy", url)
        yield folder


@pytest.fixture
def bucket(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"):
        monkeypatch.setenv(name, "testing")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
    boto3.client("s3", endpoint_url=endpoint).create_bucket(Bucket="plans")
    yield "s3://plans"
    server.stop()


def test_http_serves_imports_and_the_plans_setting(web, tmp_path):
    write_bundle(tmp_path / "plans.json", [plan()])
    with autolayout.configure(plans=f"{web}/plans.json?signature=1"):
        assert store().get(spec()) == plan()
    assert autolayout.import_plans(f"{web}/plans.json").added == 1


def test_an_export_over_http_merges(web, tmp_path):
    for number in range(2):
        autolayout.configure(cache_dir=tmp_path / f"cache{number}")
        store().put(plan(spec(number)))
        assert autolayout.export_plans(f"{web}/new.json").plans == number + 1


@pytest.mark.parametrize("layer", ["", "simplecache::"])
def test_an_import_goes_through_the_proxy(web, proxied, layer):
    write_bundle(proxied / "plans.json", [plan()])
    assert autolayout.import_plans(f"{layer}{web}/plans.json").added == 1


def test_an_export_goes_through_the_proxy_unless_the_host_is_exempt(
    web, proxied, tmp_path, monkeypatch
):
    store().put(plan())
    autolayout.export_plans(f"{web}/far.json")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    autolayout.export_plans(f"{web}/near.json")
    assert set(tmp_path.rglob("*.json")) == {proxied / "far.json", tmp_path / "near.json"}


def test_the_client_options_of_fsspec_still_hold(web, proxied, tmp_path, monkeypatch):
    write_bundle(tmp_path / "plans.json", [plan()])
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"trust_env": False}})
    assert autolayout.import_plans(f"{web}/plans.json").added == 1


@pytest.mark.parametrize("layer", ["filecache", "simplecache"])
def test_an_export_goes_past_a_cache(web, tmp_path, monkeypatch, layer):
    monkeypatch.chdir(tmp_path)
    for number in range(2):
        write_bundle(tmp_path / "plans.json", [plan(spec(n)) for n in range(10, 11 + number)])
        store().put(plan())
        assert autolayout.export_plans(f"{layer}::{web}/plans.json").plans == 2 + number
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cache", "plans.json"]


def test_a_server_error_is_not_taken_for_a_missing_bundle(web, tmp_path):
    with pytest.raises(ValueError, match=r"cannot be read.*500"):
        autolayout.export_plans(f"{web}/broken.json")
    assert not (tmp_path / "broken.json").exists()
    with pytest.raises(FileNotFoundError):
        autolayout.import_plans(f"{web}/absent.json")


def test_a_download_is_bounded(web, tmp_path, monkeypatch):
    write_bundle(tmp_path / "plans.json", [plan()])
    monkeypatch.setattr(format, "MAX_BYTES", 100)
    with pytest.raises(ValueError, match="larger than the limit"):
        autolayout.import_plans(f"{web}/plans.json")


def test_messages_leave_out_passwords_and_signatures(web):
    url = web.replace("//", "//ada:hunter2@") + "/broken.json?signature=hunter2"
    with pytest.raises(ValueError, match=r"broken\.json") as error:
        autolayout.import_plans(url)
    assert "hunter2" not in str(error.value)


def test_an_import_from_a_silent_server_ends(monkeypatch):
    monkeypatch.setattr(locations, "TRANSFER_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/plans.json"
        with pytest.raises(ValueError, match="no complete answer"):
            autolayout.import_plans(url)


def test_s3_takes_exports_and_serves_files_and_folders(bucket, tmp_path):
    for number, name in enumerate(["a.json", "a.json", "b.json"]):
        autolayout.configure(cache_dir=tmp_path / f"cache{number}")
        store().put(plan(spec(number)))
        autolayout.export_plans(f"{bucket}/fleet/{name}")
    autolayout.configure(cache_dir=tmp_path / "server")
    with autolayout.configure(plans=f"{bucket}/fleet"):
        assert len(store().entries()) == 3
    with autolayout.configure(plans=f"{bucket}/absent.json"), one_warning("does not exist"):
        assert store().get(spec()) is None
    assert autolayout.import_plans(f"{bucket}/fleet/a.json").added == 2


def test_any_fsspec_file_system_works(tmp_path):
    url = f"memory://{tmp_path.name}"
    store().put(plan())
    autolayout.export_plans(f"{url}/")
    autolayout.configure(cache_dir=tmp_path / "other")
    assert autolayout.import_plans(url).added == 1
    assert len(fsspec.filesystem("memory").ls(url)) == 1


def export_one(location, number):
    """As another machine does: without this one's lock."""
    return merging.merge_into(location, [entry_of(plan(spec(number)))])


def assert_a_rival_is_kept(location, monkeypatch, exists):
    """The rival's whole export falls between this one's last look and its write."""
    if exists:
        export_one(location, 0)
    holds = merging._holds

    def overtaken(*arguments):
        answer = holds(*arguments)
        monkeypatch.setattr(merging, "_holds", holds)
        export_one(location, 1)
        return answer

    monkeypatch.setattr(merging, "_holds", overtaken)
    assert export_one(location, 2).added == 1
    assert autolayout.import_plans(location).added == 2 + exists


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_a_rival_export_to_a_path_is_kept(scheme, exists, tmp_path, monkeypatch):
    assert_a_rival_is_kept(f"{scheme}{tmp_path}/shared/plans.json", monkeypatch, exists)
    assert [path.name for path in (tmp_path / "shared").iterdir()] == ["plans.json"]


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("kind", [Conditional, RefusingConditions])
def test_a_rival_export_over_http_is_kept(kind, exists, tmp_path, monkeypatch):
    with serving(kind, tmp_path) as url:
        assert_a_rival_is_kept(f"{url}/plans.json", monkeypatch, exists)


def test_a_rival_export_to_s3_is_kept(bucket, tmp_path, monkeypatch):
    assert_a_rival_is_kept(f"{bucket}/new.json", monkeypatch, False)
    autolayout.configure(cache_dir=tmp_path / "other")
    assert_a_rival_is_kept(f"{bucket}/old.json", monkeypatch, True)


def test_plans_that_a_late_write_dropped_are_restored(web, tmp_path, monkeypatch):
    late = [lambda: write_bundle(tmp_path / "plans.json", [plan(spec(1))])]
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: late and late.pop()())
    monkeypatch.setattr(locations, "time", clock)
    export_one(f"{web}/plans.json", 2)
    assert not late and autolayout.import_plans(tmp_path / "plans.json").added == 2


def test_many_exports_to_one_path_keep_all_plans(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(functools.partial(export_one, f"{tmp_path}/plans.json"), range(40)))
    assert autolayout.import_plans(tmp_path / "plans.json").added == 40
