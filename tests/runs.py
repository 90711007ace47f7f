"""Helpers that start scripts as users do, and read what they leave behind."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
# A script joins the contract with one line: its name, and the flags that its debug run needs, if any.
SCRIPTS = {
    "rad_sac": [],
    "dreamer": [],
    "c51_bsuite": ["--env-id", "CartPole-v1"],
    "pearl": [],
    "bc_transformer": [],
    "genrl": [],
    "skewfit": [],
    "extras.c51_sweep": ["--env-id", "CartPole-v1", "--ensemble-size", "2"],
}


class Debug:
    """A script, and one unbroken debug run of it."""

    def __init__(self, name, folder):
        self.name, self.module = name, importlib.import_module(name)
        self.path = Path(self.module.__file__)
        self.flags = ["--preset", "debug", "--device", "cpu", "--checkpoint-seconds", "60", *SCRIPTS[name]]
        self.unbroken = folder / "unbroken"
        self.run("--run-dir", self.unbroken)
        self.settings = json.loads((self.unbroken / "args.json").read_text())

    @classmethod
    def on_demand(cls, tmp_path_factory):
        return cache(lambda name: cls(name, tmp_path_factory.mktemp(name)))

    def run(self, *flags):
        self.module.main([*self.flags, *map(str, flags)])

    def launch(self, *flags):
        return launch(self.path, *self.flags, *flags)


@contextmanager
def stopped_at(script, step, after=0):
    """A run inside gets SIGTERM once it has reached this step, and passed `after` more safe points."""
    safe_point, passed = script.Run.safe_point, []

    def stopping(run):
        passed.extend([run] * (run.now.step >= step))
        if len(passed) > after:
            signal.raise_signal(signal.SIGTERM)
        safe_point(run)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=f"^{128 + signal.SIGTERM}$"):
        patch.setattr(script.Run, "safe_point", stopping)
        yield


def settings(script, flags):
    """The settings of this command line."""
    return script.make_args(**script.parse_flags(flags.split()))


class Killed(BaseException):
    pass


def fail_at_call(monkeypatch, owner, name, number, error):
    original, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        calls.append(1)
        if len(calls) == number:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, failing)


@contextmanager
def launch(*words, **variables):
    """Runs Python with these words. A variable set to None is removed from its environment."""
    env = os.environ | dict(PYTHONPATH=os.pathsep.join([str(ROOT), str(ROOT / "tests")])) | variables
    with subprocess.Popen(
        [sys.executable, *map(str, words)],
        env={name: value for name, value in env.items() if value is not None},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(*words, **variables):
    """The exit status and the output."""
    with launch(*words, **variables) as process:
        output = process.communicate(timeout=300)[0]
    return process.returncode, output


def metrics(run_dir):
    """The whole lines of the log, without timings."""
    path = Path(run_dir, "metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    timings = ("seconds", "charts/SPS", "time/")
    return [{tag: value for tag, value in json.loads(line).items() if not tag.startswith(timings)} for line in lines]


def wait_for_lines(process, run_dir, count):
    deadline = time.monotonic() + 120
    while len(metrics(run_dir)) < count:
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def checkpoint(run_dir, name="checkpoint.pt"):
    return torch.load(Path(run_dir, name), map_location="cpu", weights_only=True)


def assert_same_weights(run_dir, other):
    torch.testing.assert_close(checkpoint(run_dir)["agent"], checkpoint(other)["agent"], rtol=0, atol=0)


def assert_same_run(run_dir, other):
    assert_same_weights(run_dir, other)
    assert metrics(run_dir) == metrics(other)


def contents(folder):
    """Of the files that only training may change."""
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if path.name not in ("lock", "evaluations.jsonl")}


def fake_commands(monkeypatch, **bodies):
    """Puts these shell scripts, and this Python, first on the path. Returns a function that lists their calls."""
    (folder := Path("fake-bin").resolve()).mkdir()
    (log := folder / "calls").touch()
    for name, body in bodies.items():
        (folder / name).write_text(f"#!/bin/sh\ncd '{folder}'\n(printf '%s\\t' {name} \"$@\"; echo) >>calls\n{body}\n")
        (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]]))
    return lambda: [line.split("\t")[:-1] for line in log.read_text().splitlines()]
