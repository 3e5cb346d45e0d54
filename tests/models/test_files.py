"""Hub names, against a small imitation of the Hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models import tiny

COMMIT = "ab" * 20
NAME = "tiny/llama"
LOAD = """
import sys, tarry, tarry.models
try:
    print(tarry.models.load(sys.argv[1]).vocab_size)
except tarry.TarryError as error:
    print(error.message)
"""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        hub.requests.append(path)
        files = {file.name: file.read_bytes() for file in hub.folder.iterdir()}
        if hub.is_down:
            self.connection.close()
        elif "gated" in path:
            self.reply(403, b"", {"X-Error-Code": "GatedRepo"})
        elif NAME not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            self.reply(200, json.dumps(listing).encode())
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            self.reply(200, json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode())
        elif (data := files.get(path.rpartition("/")[2])) is None:
            self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})
        else:
            self.reply(200, data, {"ETag": digest(data)})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        fixed = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for name, value in (fixed | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.folder = root, root / "served"
        self.requests, self.is_down = [], False

    def load(self, name, script=LOAD, **settings):
        """In a new process, because the client reads its address as it is imported."""
        kept = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("HF_", "HUGGING")) and not key.lower().endswith("_proxy")
        }
        ours = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(self.root / "home"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "*",
        }
        command = [sys.executable, "-c", script, name]
        environment = kept | ours | settings
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.strip()


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path) as server:
        tiny.write_model(server.folder, "llama")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_downloads_once_and_then_needs_no_network(hub):
    (hub.folder / "pytorch_model.bin").write_bytes(b"pickle")
    assert hub.load(NAME) == "260"
    assert not any(path.endswith(".bin") for path in hub.requests)
    hub.requests.clear()
    hub.is_down = True
    assert hub.load(NAME) == "260"
    assert hub.requests == []


def test_a_cached_model_loads_without_importing_the_client(hub):
    tiny.write_model(hub.folder, "bert")
    script = LOAD + "print('huggingface_hub.file_download' in sys.modules)"
    assert [hub.load(NAME, script).split() for _ in range(2)] == [["40", "True"], ["40", "False"]]


def test_a_small_file_that_the_cache_lacks_is_downloaded(hub):
    tiny.write_json(hub.folder / "generation_config.json", {"eos_token_id": 7})
    script = LOAD.replace("vocab_size", "eos_token_ids")
    assert hub.load(NAME, script) == "(7,)"
    next(hub.root.glob("home/**/generation_config.json")).unlink()
    assert hub.load(NAME, script) == "(7,)"


def cache_in_part(hub, *more):
    """As transformers does: file by file, which leaves no list of the others."""
    script = f"""
import contextlib, sys, huggingface_hub.errors, huggingface_hub as client
for filename in {["config.json", "model.safetensors", *more]}:
    with contextlib.suppress(client.errors.EntryNotFoundError):
        client.hf_hub_download(sys.argv[1], filename)
"""
    hub.load(NAME, script, HF_HUB_DISABLE_PROGRESS_BARS="1")


def test_what_another_program_left_out_of_the_cache_is_downloaded(hub):
    tiny.write_json(hub.folder / "generation_config.json", {"eos_token_id": 7})
    cache_in_part(hub)
    assert hub.load(NAME, LOAD.replace("vocab_size", "eos_token_ids")) == "(7,)"


@pytest.mark.parametrize("offline", ["0", "1"])
def test_a_file_that_cannot_be_asked_for_is_named_in_a_warning(hub, offline):
    cache_in_part(hub)
    hub.is_down = True
    script = "import warnings; warnings.showwarning = lambda text, *_: print(text)" + LOAD
    warning, size = hub.load(NAME, script, HF_HUB_OFFLINE=offline).splitlines()
    assert warning.startswith(f"generation_config.json of {NAME} is not on this machine")
    assert size == "260"


def test_a_file_that_another_program_found_missing_is_not_asked_for(hub):
    cache_in_part(hub, "generation_config.json")
    hub.requests.clear()
    assert hub.load(NAME) == "260"
    assert hub.requests == []


def test_an_unimplemented_model_is_refused_before_its_weights_download(hub):
    tiny.write_model(hub.folder, "llama", model_type="mamba")
    assert "does not implement model_type" in hub.load(NAME)
    assert not any(path.endswith(".safetensors") for path in hub.requests)


def test_a_model_with_only_a_pickle_is_refused(hub):
    (hub.folder / "model.safetensors").rename(hub.folder / "pytorch_model.bin")
    assert "reads only safetensors" in hub.load(NAME)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("tiny/lama", "no such model on the Hugging Face Hub"),
        ("tiny/gated", "is gated"),
        ("what is this?", "neither a folder nor a Hugging Face name"),
    ],
)
def test_a_wrong_name_says_so(hub, name, message):
    assert message in hub.load(name)


def test_no_network_says_so(hub):
    hub.is_down = True
    assert "is not on this machine, and the Hugging Face Hub cannot be reached" in hub.load(NAME)
    assert "HF_HUB_OFFLINE forbids" in hub.load(NAME, HF_HUB_OFFLINE="1")
