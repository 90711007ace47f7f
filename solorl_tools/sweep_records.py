"""Tells whether the run in a directory is the one that a sweep's line asks for.

A script takes whatever is not typed from its stored run, and goes on after an edit. So it would call a run finished
that other flags, other code or another source have made. The sweep therefore records how it started each run.
"""

import json
import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from common import UserError
from solorl_tasks.naming import keyword_arguments
from solorl_tools.run_files import code_version, text_hash
from solorl_tools.scripts import MAY_CHANGE, RELEASED

Flags = dict[str, str]  # the words after each, by its setting's name
ENDS = ("total_timesteps", "target_return", "stop_after")  # the settings that can extend a run
BOOKKEEPING = MAY_CHANGE - set(ENDS)
MAY_MOVE = {"data_dir", "mnist_dir"}  # the scripts compare their content
ASK_SCRIPT = """
import importlib, json, pathlib, sys
path = pathlib.Path(sys.argv[1])
sys.path.insert(0, str(path.parent))
script = importlib.import_module(path.stem)
print(json.dumps(vars(script.make_args(**script.parse_flags(sys.argv[2:])))))
"""


def read_object(text: str | Path) -> dict[str, Any]:
    """The JSON object in a text or a file. It is empty if there is none."""
    try:
        value = json.loads(text.read_bytes() if isinstance(text, Path) else text)
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def typed_object(text: str) -> dict[str, Any]:
    """As --env-kwargs takes one. It is empty for any other value."""
    try:
        return keyword_arguments(text)
    except UserError:
        return {}


def key_paths(value: Any, prefix: str) -> list[str]:
    items = value.items() if isinstance(value, dict) else ()
    return [path for key, item in items for path in (f"{prefix}.{key}", *key_paths(item, f"{prefix}.{key}"))]


def flags_of(command: str) -> Flags:
    """Those that bear on the result. Each key of a JSON value counts as one, since a script keeps the stored keys."""
    words: dict[str, list[str]] = {}
    values: list[str] = []
    for word in shlex.split(command):
        if word.startswith("--"):
            name, _, value = word[2:].partition("=")
            name = name.replace("-", "_")
            values = words[name.removeprefix("no_")] = ["False"] if name.startswith("no_") else value.split()
        else:
            values.append(word)
    flags = {name: " ".join(values) for name, values in words.items() if name not in BOOKKEEPING}
    return flags | {path: "" for name, value in flags.items() for path in key_paths(typed_object(value), name)}


def environment_files(flags: Flags) -> list[Path]:
    """The module in this folder that --env-id names, if it does."""
    path = Path(flags.get("env_id", "").rpartition(":")[0].replace(".", "/") + ".py")
    return [path] if path.is_file() else []


def as_typed(name: str) -> str:
    setting, _, key = name.partition(".")
    return f"{f'the key {key} of ' if key else ''}--{setting.replace('_', '-')}"


def as_source(flags: Flags) -> Flags:
    return {name: value for name, value in flags.items() if name not in MAY_MOVE}


def has_results(run_dir: Path) -> bool:
    return run_dir.is_dir() and any(path.name not in ("lock", "script.py", "chosen.json") for path in run_dir.iterdir())


def receipt_of(run_dir: Path) -> str:
    """The last command that ended well there, if any."""
    path = run_dir / "finished"
    return path.read_text().strip() if path.is_file() else ""


def training_starts(run_dir: Path) -> list[int]:
    """When the run began and resumed. TensorBoard puts that in its files' names, which survive copying."""
    found = (re.match(r"events\.out\.tfevents\.(\d+)", path.name) for path in run_dir.glob("events.*"))
    return [int(match[1]) for match in found if match]


class Record:
    """What is known of the run that a command would resume. It is a hidden file beside the run's directory.

    `sources` has the commands of the runs that it waits for, by their directories.
    """

    def __init__(self, run_dir: Path, command: str, sources: dict[Path, str]) -> None:
        self.run_dir = run_dir
        self.path = run_dir.with_name(f".{run_dir.name}.json")
        _, _, self.script, _, _, *self.words = shlex.split(command)
        self.flags = flags_of(command)
        self.sources = sources
        self.exists = has_results(run_dir)
        self.settings = read_object(run_dir / "args.json")
        self.stored = read_object(self.path) if self.exists else {}
        self.known = self.stored or (self.reconstructed() if self.exists else self.of_new_run())

    def code(self) -> dict[str, str]:
        """Hashes of the script, and of the module in this folder that --env-id names."""
        files = {"script": Path(self.script)} | {path.as_posix(): path for path in environment_files(self.flags)}
        return {name: text_hash(path) for name, path in files.items() if path.is_file()}

    def of_new_run(self) -> dict[str, Any]:
        sources = {path.name: as_source(flags_of(command)) for path, command in self.sources.items()}
        return dict(flags=self.flags, sources=sources, code=self.code(), accepted=False)

    def reconstructed(self) -> dict[str, Any]:
        """For a run that was started by hand, or by a release that kept no record."""
        sources = {path.name: as_source(flags_of(receipt_of(path) or line)) for path, line in self.sources.items()}
        flags = flags_of(receipt) if (receipt := receipt_of(self.run_dir)) else self.flags
        return dict(flags=flags, sources=sources, code=self.code(), accepted=self.is_from_release())

    def is_from_release(self) -> bool:
        """Such a run goes on with today's script and its own settings, although both have changed."""
        return code_version(self.run_dir) in RELEASED or (self.run_dir / "args.json.old").exists()

    def save(self) -> None:
        """Call it before the command runs, and after. Its first sight of the run's ends is the one that counts."""
        known = dict(self.known)
        if self.exists and self.settings:
            known.setdefault("ends", {name: self.settings[name] for name in ENDS if name in self.settings})
        if known != self.stored:
            unfinished = self.path.with_suffix(".partial")
            unfinished.write_text(json.dumps(known))
            unfinished.replace(self.path)

    def accept_edits(self) -> None:
        self.known = self.known | dict(code=self.code(), accepted=self.exists)

    def edited_files(self) -> list[str]:
        before = dict(self.known["code"])
        if not self.known["accepted"] and (started_by := code_version(self.run_dir)):
            before["script"] = started_by  # it may have been edited while the job was in a queue
        changed = [name for name, now in self.code().items() if before.get(name, now) != now]
        return [self.script if name == "script" else name for name in changed]

    def untyped_settings(self) -> list[str]:
        """Those that the run has, and that a new run from this line would not have."""
        if dropped := [name for name in self.known["flags"] if name not in self.flags]:
            return dropped
        ends = self.known.get("ends", {})
        if extended := [name for name in ends if name not in self.flags and self.settings.get(name) != ends[name]]:
            return extended
        if self.stored:
            return []
        # Earlier releases wrote a new receipt after a flag was dropped. --init-from brings its source's preset.
        if self.settings.get("preset", "fast") != "fast" and not self.flags.keys() & {"preset", "init_from"}:
            return ["preset"]
        if receipt_of(self.run_dir) or self.is_from_release() or not code_version(self.run_dir):
            return []
        answer = subprocess.run([sys.executable, "-c", ASK_SCRIPT, self.script, *self.words], capture_output=True)
        new = read_object(answer.stdout.decode().strip().rpartition("\n")[2])  # if it failed, so will the run
        names = [name for name in new if name not in BOOKKEEPING | MAY_MOVE | self.flags.keys()]
        return [name for name in names if self.settings.get(name, new[name]) != new[name]]

    def is_past_budget(self) -> bool:
        budget = self.flags.get("total_timesteps", "").replace("_", "")
        is_number = bool(re.fullmatch(r"\d+\.?\d*(e\d+)?", budget))
        return is_number and self.settings.get("total_timesteps", 0) > float(budget)

    def changed_sources(self) -> list[Path]:
        """The runs that this one has read from, in the sweep or outside, and that have changed since or are to."""
        paths = [Path(word.partition("=")[2] if word.startswith("--") else word) for word in self.words]
        paths = [path for path in paths if path.parent.name != "snapshots"]  # an extension leaves those as they are
        folders = dict.fromkeys(folder for path in paths for folder in (path, *path.parents) if folder.parts)
        began = min(training_starts(self.run_dir), default=math.inf)
        changed = [source for source in self.sources if not has_results(source)]
        for folder in folders:
            if folder in self.sources:
                now = as_source(flags_of(self.sources[folder]))
                changed += [folder] if self.known["sources"].get(folder.name, now) != now else []
            is_run = os.path.isfile(folder / "args.json")  # noqa: PTH113, a Path raises if a word is too long for one
            if is_run and not folder.samefile(self.run_dir) and max(training_starts(folder), default=0) > began:
                changed.append(folder)
        return changed

    def objection(self) -> str:
        """Why the directory holds another run than the line asks for. It is empty if it does not."""
        if not self.exists:
            return ""
        if names := self.untyped_settings():
            return f"was made with {', '.join(map(as_typed, names))}, which its line lacks"
        if self.is_past_budget():
            return f"has a budget of {self.settings['total_timesteps']:,} steps, more than its line's --total-timesteps"
        if sources := self.changed_sources():
            return f"started from {sources[0]} as it was, and that run has been or would be extended or made again"
        if files := self.edited_files():
            return f"was made before {files[0]} was edited; if the edit changes no result, add --accept-edits"
        return ""
