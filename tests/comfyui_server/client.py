"""A ComfyUI server of the check's own, on the loopback interface, and graphs to post to it."""

import itertools
import json
import os
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from tests.helpers.paths import ROOT

_PATIENCE = 600  # seconds
_numbers = itertools.count()
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Output:
    """One output of a node, with all that it depends on."""

    kind: str
    inputs: dict
    number: int
    slot: int = 0

    def __getitem__(self, slot):
        return replace(self, slot=slot)

    def graph(self):
        graph = {}
        inputs = dict(self.inputs)
        for name, value in self.inputs.items():
            if isinstance(value, Output):
                graph |= value.graph()
                inputs[name] = [str(value.number), value.slot]
        return graph | {str(self.number): {"class_type": self.kind, "inputs": inputs}}


def node(kind, **inputs):
    return Output(kind, inputs, next(_numbers))


def wait_for(condition):
    deadline = time.monotonic() + _PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the server took too long"
        time.sleep(0.05)
    return result


class NodeError(Exception):
    """What the server would show the user."""


@dataclass
class Server:
    base: Path
    port: int
    process: subprocess.Popen

    def request(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        try:
            with _direct.open(f"http://127.0.0.1:{self.port}{path}", data, _PATIENCE) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def is_up(self):
        assert self.process.poll() is None, (self.base / "server.log").read_text()
        with suppress(urllib.error.URLError):
            return self.request("/system_stats")

    def post(self, graph):
        return self.request("/prompt", {"prompt": graph})["prompt_id"]

    def outcome(self, prompt):
        return wait_for(lambda: self.request(f"/history/{prompt}"))[prompt]

    def run(self, graph):
        """Returns the paths of the files that the graph shows."""
        outcome = self.outcome(self.post(graph))
        event, details = outcome["status"]["messages"][-1]
        if event != "execution_success":
            error = NodeError(details["exception_message"])
            error.add_note("".join(details["traceback"]))
            raise error
        shown = (file for output in outcome["outputs"].values() for file in output.get("images", ()))
        return [self.base / file["type"] / file["subfolder"] / file["filename"] for file in shown]

    def give(self, tensor):
        """A node whose outputs are the tensor as an image, a latent and a mask, and then a conditioning."""
        name = f"{next(_numbers)}.pt"
        torch.save(tensor, self.base / "input" / name)
        return node("Read", name=name)

    def value(self, output):
        name = f"{next(_numbers)}.pt"
        self.run(node("Write", value=output, name=name).graph())
        return torch.load(self.base / "output" / name)

    def progress(self, prompt):
        return [
            event["value"] for event in self.request("/probe")["progress"] if event["prompt_id"] == prompt
        ]


@contextmanager
def serving(comfyui, python, base):
    """Run ComfyUI with its models, outputs and custom nodes in `base`, and this checkout's library."""
    for name in ("input", "output", "front", "user", "models/vae", "models/checkpoints"):
        (base / name).mkdir(parents=True)
    shutil.copytree(ROOT / "integrations" / "comfyui", base / "custom_nodes" / "halo_vae")
    shutil.copy(Path(__file__).with_name("probe.py"), base / "custom_nodes")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [python, str(comfyui / "main.py"), "--cpu", "--disable-api-nodes"]
    command += ["--listen", "127.0.0.1", "--port", str(port)]
    command += ["--base-directory", str(base), "--front-end-root", str(base / "front")]
    command += ["--database-url", "sqlite:///:memory:"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "sat")}
    with (base / "server.log").open("w") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            server = Server(base, port, process)
            wait_for(server.is_up)
            yield server
        finally:
            process.kill()
            process.wait()
            shutil.rmtree(base / "models")  # gigabytes
