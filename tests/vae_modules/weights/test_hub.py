"""load_vae on a Hub id, through the Hub's real client and a server on this machine."""

import hashlib
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub.constants
import pytest
import torch

from sgm.errors import UserError
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.weights import assert_same_weights
from vae_modules import load_vae
from vae_modules.weights.matching import name_weights
from vae_modules.weights.wan import Wan

ID = "someone/tiny-vae"


class Handler(BaseHTTPRequestHandler):
    """Serves `server.folder` by name, and cannot list it. `server.refusal` answers every request instead."""

    def do_HEAD(self):
        name = self.path.partition("/resolve/")[2].partition("/")[2]
        self.server.asked.append(name)
        file = self.server.folder / name
        status, code = self.server.refusal or ((200, None) if file.is_file() else (404, "EntryNotFound"))
        body = file.read_bytes() if status == 200 else b""
        self.send_response(status)
        if not self.server.refusal:
            self.send_header("X-Repo-Commit", "c" * 40)
        if code:
            self.send_header("X-Error-Code", code)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.refusal, server.asked = tmp_path / "remote", None, []
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("place", ["remote", "remote/vae"])
def test_a_cached_id_loads_without_bars_whatever_the_hub_answers(server, saved, place, capfd, monkeypatch):
    expected = load_vae(saved("image", place)[0])
    assert_same_weights(load_vae(ID), expected)
    capfd.readouterr()
    server.asked.clear()
    for server.refusal in (None, (404, None), (404, "EntryNotFound"), (401, "GatedRepo"), (503, None)):
        assert_same_weights(load_vae(ID), expected)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_same_weights(load_vae(ID), expected)
    assert capfd.readouterr() == ("", "")
    # Without a network, a request for a file that is not cached would take half a minute.
    assert all((server.folder / name).is_file() for name in server.asked)


@pytest.mark.parametrize(
    ("refusal", "cause"),
    [
        ((401, "GatedRepo"), "gated.*log in"),
        ((401, "RepoNotFound"), "no such repository, or it is private"),
        ((404, "RevisionNotFound"), "no branch, tag or commit"),
        ((404, None), "no VAE's file"),
        ((403, None), "status 403"),
    ],
)
def test_a_refusal_gives_its_true_cause(server, refusal, cause):
    server.refusal = refusal
    with pytest.raises(UserError, match=cause) as error:
        load_vae(ID, revision="v2")
    assert "offline" not in str(error.value)


def test_a_repositorys_only_variant_is_named(server, saved):
    reference, _ = saved("image", "remote", {"variant": "bf16"})
    with pytest.raises(UserError, match="Choose a variant: bf16"):
        load_vae(ID)
    assert_same_weights(load_vae(ID, variant="bf16"), load_vae(reference))


def test_a_publishers_file_loads_without_a_warning(server, caplog):
    vae = load_vae(tiny_diffusers_model("wan21", z_dim=16))
    names = name_weights(vae, Wan().original_key)
    server.folder.mkdir()
    (server.folder / "config.json").write_text('{"_class_name": "WanModel"}')
    torch.save(
        {names[key]: value for key, value in vae.state_dict().items()}, server.folder / "Wan2.1_VAE.pth"
    )
    with caplog.at_level(logging.WARNING):
        assert_same_weights(load_vae(ID), vae)
    assert not caplog.records
