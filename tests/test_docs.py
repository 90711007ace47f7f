"""Runs the bash blocks of the READMEs and of every page in docs/, in order, at debug size.

`<!-- not run in tests: REASON -->` on the line before a block exempts it.
"""

import importlib
import os
import re
import shlex
import shutil
import subprocess
import tomllib
from pathlib import Path

import numpy as np
import pytest
from edits import insert
from runs import ROOT, fake_commands

from solorl_tools import scripts

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
SCRIPTS = {f"{name.replace('.', '/')}.py": name for name in scripts.SCRIPTS}
INSTALLED = {f"solorl-{Path(file).stem.replace('_', '-')}": file for file in SCRIPTS}
SCRIPT_COMMAND = rf"(python \S+\.py|{'|'.join(INSTALLED)})"
# These change the machine, serve for ever, or would start the tests again.
NOT_RUN = ("apt ", "pip ", "pytest", "tensorboard ", ".ci/")


def exorl_walker(folder):
    folder.mkdir(parents=True)
    rng, widths = np.random.default_rng(0), dict(observation=24, action=6, reward=1, physics=18)
    arrays = {name: rng.random((65, width), np.float32) for name, width in widths.items()}
    np.savez(folder / "20240101T120000_0_64.npz", discount=np.ones((65, 1), np.float32), **arrays)


def worked_idea(path):
    """Each Python block of the page says where in the copy it goes."""
    text, page = (ROOT / "rad_sac.py").read_text(), (ROOT / "docs/idea.md").read_text()
    for side, place, code in re.findall(r"```python\n# At the (start|end) of (\S+)\n((?s:.*?))```", page):
        text = insert(text, place, code, at_end=side == "end")
    assert text.count("self.predictor_optimizer") == 2
    path.write_text(text)


# What the pages expect the reader to have.
BROUGHT = {"exorl/walker": exorl_walker, "curiosity.py": worked_idea}
# What takes minutes even at debug size, and what stands in for it.
SMALLER = {
    "--env-id bsuite ": "--env-id bandit/0,catch/0 ",
    "--env-id catch,": "--env-id catch/0,",
    "--env-id arms+ants ": "--env-id arm2/reach,ant4/reach ",
}


def commands(page):
    """A loop or a pipeline is one command."""
    for exempt, block in re.findall(r"(<!-- not run in tests: .+ -->\n+)?```bash\n((?s:.*?))```", page.read_text()):
        pending = ""
        for line in [] if exempt else block.replace("\\\n", " ").splitlines():
            pending += re.sub(r"(^|\s+)# .*", "", line) + "\n"
            if subprocess.run(["bash", "-n", "-c", pending], capture_output=True).returncode == 0:
                yield from pending.strip().split(" && ") if pending.strip() else ()
                pending = ""
        assert not pending, "a block ends in the middle of a command"


def debug_flags(script, words):
    """Flags to add. The command is first checked at its full size."""
    typed = script.parse_flags(words)
    full_size, stored = script.make_args(**typed), script.stored_settings(typed)
    free = script.MAY_CHANGE | script.ALSO_MAY_CHANGE | {"seed", "total_timesteps"}
    if stored and (full_size.eval_only or typed.keys() <= free):
        flags, budget = [], 2 * stored["total_timesteps"]
    else:
        flags, budget = ["--preset", "debug"], script.make_args(preset="debug").total_timesteps
    flags += ["--total-timesteps", str(budget)] if "total_timesteps" in typed else []
    return flags + (["--no-compile"] if typed.get("compile") else [])


def shrunk(command):
    """A shell command at debug size: one seed, and one run of a sweep that chooses none."""
    command = re.sub(r"(for seed in \S+)[^;]*", r"\1", command)
    if (sweep := re.match(r"benchmarks/\w+\.sh", command)) and "--only" not in command:
        listing = subprocess.run([sweep[0], "--status"], capture_output=True, text=True).stdout
        command = command.replace(sweep[0], f"{sweep[0]} --only {listing.partition(':')[0]}")
    if sweep or re.search(r"solorl-sweep|sweep\.py", command):
        return f"{command} {'' if ' -- ' in command else '--'} --preset debug --no-compile"
    if command.startswith("for "):
        return re.sub(rf"(?m)^\s*{SCRIPT_COMMAND} .*", r"\g<0> --preset debug", command)
    return f"{command} --preset debug" if command.startswith(("torchrun ", "python extras/")) else command


def run(command):
    for large, small in SMALLER.items():
        command = command.replace(large, small)
    for folder in (Path(name) for name in BROUGHT if name in command and not Path(name).exists()):
        BROUGHT[str(folder)](folder)
    # .ci/check-install tries the scripts' installed commands themselves.
    command = re.sub(f"^({'|'.join(INSTALLED)})", lambda match: f"python {INSTALLED[match[1]]}", command)
    program, name, *words = shlex.split(command) if " " in command else [command, ""]
    if program == "python" and name in SCRIPTS:  # in this process, which saves importing torch every time
        script = importlib.import_module(SCRIPTS[name])
        script.main(words + debug_flags(script, words))
    elif not command.startswith(NOT_RUN):
        subprocess.run(["bash", "-euo", "pipefail", "-c", shrunk(command)], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_commands_run(page, monkeypatch):
    for folder in ("benchmarks", "extras"):
        shutil.copytree(ROOT / folder, folder)
    for name in SCRIPTS:
        shutil.copy(ROOT / name, name)
    fake_commands(monkeypatch, squeue="", scontrol="", sbatch="echo 1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path.cwd()), str(ROOT)]))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name, code in re.findall(r"Save \w+ as `(\w+\.py)`:\s+```python\n((?s:.*?))```", page.read_text()):
        Path(name).write_text(code)
    for command in commands(page):
        print(f"$ {command}")
        run(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_extras_and_linked_files_and_headings_exist(page):
    text, project = page.read_text(), tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {name for names in re.findall(r'"\.\[([\w,]+)\]"', text) for name in names.split(",")}
    assert extras <= project["optional-dependencies"].keys()
    links = re.findall(r'(?:\]\(|src=")(?!https?:)([\w./-]+)[#)"]', re.sub(r"(?s)```.*?```", "", text))
    assert [link for link in links if not (page.parent / link).exists()] == []
    for file, anchor in re.findall(r"\]\(([\w./-]*)#([\w-]+)\)", text):
        headings = re.findall(r"(?m)^#+ (.*)", (page.parent / (file or page.name)).read_text())
        assert anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
