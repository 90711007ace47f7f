"""Runs that a released commit stored still open, evaluate and resume. The release's code comes from git history."""

import io
import os
import re
import subprocess
import tarfile
from importlib import import_module

import pytest
import torch
from runs import ROOT, SCRIPTS, checkpoint, finish, metrics

RELEASE = "0490c89"
# In the release's own process: stop a run at three quarters, evaluate it, and finish a copy of it.
STORE = """
import contextlib, importlib, shutil, signal, sys
script, flags = importlib.import_module(sys.argv[1]), sys.argv[2:]
assert script.FORMAT == 1
safe_point = script.Run.safe_point

def stopping(run):
    if run.learner.step >= 0.75 * run.args.total_timesteps and run.dir.name == "stopped":
        signal.raise_signal(signal.SIGTERM)
    safe_point(run)

script.Run.safe_point = stopping
with contextlib.suppress(SystemExit):
    script.main([*flags, "--run-dir", "stopped"])
script.main(["--run-dir", shutil.copytree("stopped", "finished")])
script.main(["--run-dir", "stopped", "--eval-only"])
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    if not (ROOT / ".git").exists():
        pytest.skip("needs the project's git history")
    files = [RELEASE, "common", *(f"{name}.py" for name in SCRIPTS)]
    archive = subprocess.run(["git", "-C", ROOT, "archive", *files], stdout=subprocess.PIPE, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


def numbers_of_last_line(output):
    return set(re.findall(r"-?\d+\.\d+", output.splitlines()[-1]))


@pytest.mark.parametrize(
    ("name", "task"),
    [
        *SCRIPTS.items(),
        # New runs see this camera, but the release saw render().
        ("rad_sac", ["--env-id", "user_envs:Sideways-v0", "--total-timesteps", "500"]),
    ],
    ids=[*SCRIPTS, "rad_sac-channels-first"],
)
def test_a_stopped_run_evaluates_and_resumes_as_it_would_have_in_the_release(release, name, task, capsys):
    script, flags = import_module(name), ["--preset", "debug", "--device", "cpu", *task]
    status, output = finish("-c", STORE, name, *flags, PYTHONPATH=os.pathsep.join([str(release), str(ROOT / "tests")]))
    assert status == 0, output
    assert 0 < checkpoint("stopped")["step"] < checkpoint("finished")["step"]

    script.main(["--run-dir", "stopped", "--eval-only"])
    assert set() < numbers_of_last_line(output) <= numbers_of_last_line(capsys.readouterr().out)
    script.main([*flags, "--run-dir", "stopped"])
    rounding = 1e-5 if name == "rad_sac" else 0  # it runs another of torch's convolution kernels than the release
    torch.testing.assert_close(*(checkpoint(run)["agent"] for run in ("stopped", "finished")), rtol=0, atol=rounding)
    for line, released in zip(metrics("stopped"), metrics("finished"), strict=True):
        shared = {tag: line[tag] for tag in released}  # today's script may log more
        assert shared == pytest.approx(released, rel=rounding, abs=rounding)
    script.main(["--run-dir", "finished"])
    assert "already finished" in capsys.readouterr().out
