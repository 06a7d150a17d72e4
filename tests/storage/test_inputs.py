"""Data and models come from a remote store, and an export goes to one."""

import http.server
import os
import sys
import threading
from functools import partial
from pathlib import Path

import pytest

from rlctl.client.tool_process import ToolProcess
from rlctl.config.load import recipe_file
from rlctl.engine.data.sources import resolve
from rlctl.engine.models import files
from rlctl.run import export_upload
from rlctl.system.environment import Environment
from rlctl.system.remote.folder import Missing, RemoteFolder, StoreError
from tests.support import local
from tests.support.cli import free_port
from tests.support.models import make_shallow
from tests.support.recipes import write_recipe
from tests.support.refusals import refused
from tests.support.s3 import KEY_ID, SECRET

TREE = ["a.jsonl", "b.csv", "notes.bin", ".hidden.jsonl", "x/c.jsonl", "x/y/d.jsonl", "z/c.jsonl"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_shallow(tmp_path_factory.mktemp("shallow"))


@pytest.fixture
def web(tmp_path):
    """Serves the test's folder, and notes each request."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            server.seen.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        server.seen, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def read(entry, root):
    sources = resolve.expand("data.train", [f"{root}/{entry}"])
    notes = [note.replace(str(root), "") for source in sources for note in source.notes]
    return [(source.name.removeprefix(str(root)), source.path.read_bytes()) for source in sources], set(notes)


def test_a_url_names_the_files_that_the_same_path_names_on_a_disk(bucket, tmp_path):
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    bucket.put_folder(tmp_path, "rows")
    bucket.put("rows/x/", b"")  # how a web console makes a folder

    for entry in ("a.jsonl", "", "x", "*.jsonl", "*/c.jsonl", "**/*.jsonl", "[xz]", "x/**"):
        assert read(entry, f"{bucket.url}/rows") == read(entry, tmp_path), entry
    assert read("*/?.jsonl", f"file://{tmp_path}") == read("*/?.jsonl", tmp_path)


def test_a_data_file_is_downloaded_again_only_if_it_has_changed(bucket):
    bucket.put("a.jsonl", b"old")
    (first,) = resolve.expand("data.train", [f"{bucket.url}/a.jsonl"])
    inode = first.path.stat().st_ino
    assert resolve.expand("data.train", [f"{bucket.url}/*.jsonl"])[0].path.stat().st_ino == inode
    bucket.put("a.jsonl", b"new")
    assert read("a.jsonl", bucket.url)[0] == [("/a.jsonl", b"new")]


def test_a_data_file_comes_over_http(web, tmp_path):
    (tmp_path / "a.jsonl").write_text("rows")
    assert read("a.jsonl", web.url)[0] == [("/a.jsonl", b"rows")]


def test_a_web_server_out_of_reach_is_not_taken_for_a_missing_file(web):
    with pytest.raises(Missing):
        read("none.jsonl", web.url)
    with pytest.raises(StoreError) as raised:
        read("none.jsonl", f"http://127.0.0.1:{free_port()}")
    assert not isinstance(raised.value, Missing)


def test_a_listing_cannot_name_a_file_outside_its_folder(bucket, monkeypatch):
    bucket.put("model/config.json", b"{}")
    hostile = [{"name": f"{bucket.name}/model/../config.json", "type": "file", "size": 2}]
    monkeypatch.setattr("s3fs.S3FileSystem._ls", _answering(hostile))
    with refused("model.path", "../config.json"):
        files.download(f"{bucket.url}/model", None, [])


def _answering(value):
    async def answer(*_, **__):
        return value

    return answer


def test_what_is_missing_is_named_and_no_bucket_is_created(bucket, s3_client, monkeypatch):
    bucket.put("folder/notes.txt", b"")
    for url in (
        f"{bucket.url}/none.jsonl",
        f"{bucket.url}/*.csv",
        f"{bucket.url}/folder",
        "s3://none/a.jsonl",
    ):
        with refused("data.eval", url):
            resolve.expand("data.eval", [url])
    with refused("checkpoint.mirror", "s3://none/runs"):
        RemoteFolder("checkpoint.mirror", "s3://none/runs").require_writable()
    assert "none" not in [entry["Name"] for entry in s3_client.list_buckets()["Buckets"]]
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with refused("data.train", "pip install gcsfs"):
        resolve.expand("data.train", ["gs://bucket/a.jsonl"])
    with refused("data.train", "s4://"):
        resolve.expand("data.train", ["s4://bucket/a.jsonl"])


def test_a_store_out_of_reach_is_not_taken_for_an_empty_folder(bucket, monkeypatch):
    monkeypatch.setenv("FSSPEC_S3_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    with refused("DIR", bucket.url, "127.0.0.1"):
        RemoteFolder("DIR", bucket.url).files_if_any()


def test_the_metadata_address_is_asked_for_credentials_only_if_the_user_says_so(bucket, web, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", web.url)
    for name in ("AWS_SHARED_CREDENTIALS_FILE", "AWS_CONFIG_FILE"):
        monkeypatch.setenv(name, os.devnull)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    with refused("data.train", "denied", "credentials"):
        resolve.expand("data.train", [f"{bucket.url}/a.jsonl"])
    assert not web.seen and "AWS_EC2_METADATA_DISABLED" not in os.environ

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    with refused("data.train", "denied"):
        resolve.expand("data.train", [f"{bucket.url}/a.jsonl"])
    assert "/latest/api/token" in web.seen


def test_only_a_run_that_names_a_store_gets_its_credentials(bucket, model, tmp_path, monkeypatch):
    monkeypatch.setenv("FSSPEC_S3_TOKEN", "a-token")
    monkeypatch.setenv("AWS_REGION", "eu-north-1")

    def environment(*overrides):
        recipe = recipe_file.load(str(write_recipe(tmp_path, model)), overrides)
        return Environment.capture({}, recipe.secret_names)

    for override in ("data.eval={a = 'URL'}", "model.path=URL", "checkpoint.mirror=URL"):
        captured = environment(override.replace("URL", f"{bucket.url}/x"))
        assert captured.secrets.items() >= (bucket.variables | {"FSSPEC_S3_TOKEN": "a-token"}).items()
        assert captured.variables["AWS_REGION"] == "eu-north-1"
    for captured in (environment(), environment("data.train=gs://bucket/x")):
        assert not {KEY_ID, SECRET, "a-token"} & set(captured.with_secrets().values())


def test_a_chats_tools_get_only_the_credentials_that_the_recipe_names(bucket, model, tmp_path):
    code = "import os\ndef look() -> str:\n    return str([key for key in os.environ if 'ACCESS_KEY' in key])"
    (tmp_path / "tools.py").write_text(code)
    tables = {
        "tool": [{"type": "python", "path": "tools.py", "function": "look"}],
        "env": {"secrets": ["AWS_ACCESS_KEY_ID"]},
        "checkpoint": {"mirror": bucket.url},
    }
    folder = local.stage(write_recipe(tmp_path, model, **tables))
    Environment.capture({}, bucket.variables).write(folder.environment)
    with ToolProcess(folder) as tools:
        assert len(tools.schemas) == 1
        assert tools.call("look", {}) == "['AWS_ACCESS_KEY_ID']"


def test_a_run_keeps_the_model_that_the_store_had_when_it_was_checked(bucket, model, tmp_path):
    bucket.put_folder(model, "model")
    bucket.put("model/optimizer.pt", b"not needed")
    url = f"{bucket.url}/model"
    assert not (files.download(url, None, []) / "model.safetensors").exists()  # as in `rlctl check`
    recipe = write_recipe(
        tmp_path, url, teacher=[{"path": url}], algorithm={"type": "distill", "task_rewards": True}
    )
    plan = local.plan_of(recipe)
    assert plan.model.fingerprint == plan.scorers["teacher.0"].fingerprint == files.fingerprint(model, False)
    assert not Path(plan.model.folder, "optimizer.pt").exists()

    weights = (model / "model.safetensors").read_bytes()
    bucket.put("model/model.safetensors", weights[:-4] + b"1234")
    assert (files.download(url, None, ["*.safetensors"]) / "model.safetensors").read_bytes()[-4:] == b"1234"
    assert Path(plan.model.folder, "model.safetensors").read_bytes() == weights
    with refused("model.path", plan.model.revision):
        files.download(url, plan.model.revision, [])


@pytest.mark.parametrize("fault", ["cut short", "replaced"])
def test_a_model_that_is_cut_short_or_replaced_in_its_download_is_not_kept(bucket, monkeypatch, fault):
    bucket.put("model/config.json", b"{}")
    bucket.put("model/model.safetensors", b"12345678")
    folder, download = files.download(f"{bucket.url}/model", None, []), RemoteFolder.download

    def faulty(store, name, target):
        download(store, name, target)
        if fault == "replaced":
            bucket.put(f"model/{name}", b"abcdefgh")
        else:
            os.truncate(target, 4)

    monkeypatch.setattr(RemoteFolder, "download", faulty)
    with refused("model.path", "model.safetensors"):
        files.download(f"{bucket.url}/model", None, ["*.safetensors"])
    assert not list(folder.glob("*safetensors"))


def export(bucket, tmp_path, during=lambda: None):
    with export_upload.writing(f"{bucket.url}/out", tmp_path) as scratch:
        for name in ("config.json", "model.safetensors", "tokenizer.json"):
            (scratch / name).write_text(name)
        during()


def test_an_export_gets_its_configuration_last_and_a_failed_export_leaves_nothing(
    bucket, tmp_path, monkeypatch
):
    upload = RemoteFolder.upload

    def failing(store, source, name):
        if name == "config.json":
            assert {"out/model.safetensors", "out/tokenizer.json"} < set(bucket.keys())
            raise StoreError("DIR", "the network is down")
        upload(store, source, name)

    monkeypatch.setattr(RemoteFolder, "upload", failing)
    with refused("DIR", "network"):
        export(bucket, tmp_path)
    assert bucket.keys() == [] == list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["config.json", ".rlctl-export-1234"])
def test_an_export_replaces_nothing_even_if_it_appears_during_the_export(bucket, tmp_path, name):
    for during in (lambda: bucket.put(f"out/{name}", b"mine"), lambda: pytest.fail("it began")):
        with refused("s3://", "another export" if name.startswith(".") else name):
            export(bucket, tmp_path, during)
        assert (bucket.keys(), bucket.get(f"out/{name}")) == ([f"out/{name}"], b"mine")
