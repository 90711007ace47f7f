"""Stores a small run of an earlier release as NAME.zip, for test_migrate.py. It needs the project's git history.

    python tests/old_runs/make.py NAME COMMIT SCRIPT STEP [FLAGS...]

The run is stopped at STEP. With `--init-from source` among the flags, a finished run of the other flags is its source.
Beside the run, `expected.json` has the command, the release's --eval-only line, and its log of the resumed run.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# This runs in the release's own process.
STORE = """
import contextlib, importlib, shutil, signal, sys
script, step, flags = importlib.import_module(sys.argv[1]), int(sys.argv[2]), sys.argv[3:]
safe_point = script.Run.safe_point

def stopping(run):
    if run.learner.step >= step and run.dir.name == "run":
        signal.raise_signal(signal.SIGTERM)
    safe_point(run)

script.Run.safe_point = stopping
if "--init-from" in flags:
    script.main([*(word for word in flags if word not in ("--init-from", "source")), "--run-dir", "source"])
with contextlib.suppress(SystemExit):
    script.main([*flags, "--run-dir", "run"])
script.main(["--run-dir", shutil.copytree("run", "resumed")])
script.main(["--run-dir", "run", "--eval-only"])
"""


def main(name, commit, script, step, *flags):
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as scratch:
        archive = subprocess.run(["git", "-C", ROOT, "archive", commit], stdout=subprocess.PIPE, check=True).stdout
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        env = os.environ | dict(PYTHONPATH=os.pathsep.join([release, str(ROOT / "tests")]), SOLORL_CACHE="cache")
        command = [sys.executable, "-c", STORE, script, step, *flags]
        output = subprocess.run(command, cwd=scratch, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
        kept = Path(scratch, "kept")
        unneeded = shutil.ignore_patterns(
            "events.*", "script.py", "lock", "evaluations.jsonl", "*.previous.pt", "*.mp4"
        )
        shutil.copytree(Path(scratch, "run"), kept / "run", ignore=unneeded)
        resumed = [json.loads(line) for line in Path(scratch, "resumed/metrics.jsonl").read_text().splitlines()]
        expected = dict(commit=commit, script=script, flags=flags, evaluation=output.splitlines()[-1], resumed=resumed)
        (kept / "expected.json").write_text(json.dumps(expected))
        print(shutil.make_archive(str(Path(__file__).resolve().parent / name), "zip", kept))


if __name__ == "__main__":
    main(*sys.argv[1:])
