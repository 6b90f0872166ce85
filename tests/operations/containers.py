"""Containers' commands run as plain processes, on loopback and in temporary folders."""

import json
import os
import re
import subprocess

import yaml

from tests.operations.image import image_environment
from tests.operations.support import ROOT, eventually, free_address, run


def compose(*options, **variables):
    """The project as Compose understands it."""
    command = ("docker-compose", "--file", ROOT / "deploy/compose.yaml", *options)
    environment = {"PATH": os.environ["PATH"], **variables}
    done = run(*command, "config", "--format=json", env=environment)
    assert not done.stderr
    return json.loads(done.stdout)


def stateful_set():
    return yaml.safe_load((ROOT / "deploy/kubernetes/statefulset.yaml").read_text())


class Containers:
    """They share a network, on which each NAME:PORT has a loopback address of its own."""

    def __init__(self, folder, programs, cache):
        self._folder, self._programs, self._cache = folder, programs, cache
        self._addresses, self.processes = {}, {}

    def address(self, name, port):
        while (name, int(port)) not in self._addresses:
            if (address := free_address()) not in self._addresses.values():
                self._addresses[name, int(port)] = address
        return self._addresses[name, int(port)]

    def path(self, name, path):
        return self._folder / name / path.lstrip("/")

    def translate(self, name, text):
        if text.startswith("/"):
            return str(self.path(name, text))
        text = text.replace("0.0.0.0:", f"{name}:")
        return re.sub(r"([\w-]+):(\d{4})\b", lambda found: self.address(*found.groups()), text)

    def command(self, name, command, variables):
        """Arguments for `subprocess`. Nothing is inherited but what the image would have."""
        variables = image_environment() | variables
        environment = {key: self.translate(name, value) for key, value in variables.items()}
        if port := environment.get("ROWBANK_STREAM_PORT"):
            environment["ROWBANK_STREAM_PORT"] = self.address(name, port).rpartition(":")[2]
        environment["PATH"] = str(self._programs)
        environment["XDG_CACHE_HOME"] = str(self._cache)  # Shared, to compile only once.
        os.makedirs(environment["HOME"], exist_ok=True)
        arguments = [self.translate(name, word) for word in command]
        return {"args": arguments, "env": environment, "cwd": environment["HOME"]}

    def start(self, name, command, variables):
        arguments = self.command(name, command, variables)
        with open(self._folder / f"{name}.log", "ab") as log:
            self.processes[name] = subprocess.Popen(**arguments, stdout=log, stderr=log)

    def log(self, name):
        return (self._folder / f"{name}.log").read_text()

    def run(self, name, command, variables):
        arguments = self.command(name, command, variables)
        return subprocess.run(**arguments, capture_output=True, text=True, timeout=280)

    def wait_until_serving(self, name):
        def serves():
            assert self.processes[name].poll() is None, self.log(name)
            return "serving on" in self.log(name).rpartition("stopped")[2]

        eventually(serves)

    def stop(self, name):
        self.processes[name].terminate()
        assert self.processes[name].wait(120) == 0, self.log(name)

    def close(self):
        for process in self.processes.values():
            process.kill()
            process.wait()
