"""Earlier releases' runs are upgraded, evaluate to the same score, and resume. `old_runs/make.py` made them."""

import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from runs import ROOT, Killed, assert_same_run, checkpoint, contents, fail_at_call, metrics, stopped_at

from solorl_tools.migrate import main as migrate

STORED = sorted(path.stem for path in (ROOT / "tests/old_runs").glob("*.zip"))
# These draw other random numbers than their releases did, so a resumed run takes another course.
OTHER_DRAWS = ("c51_bsuite", "skewfit", "pearl-1-mid", "pearl-2-mid")


def unpack(name, folder="."):
    """A name starts with the module that reads the run today."""
    shutil.unpack_archive(ROOT / f"tests/old_runs/{name}.zip", folder)
    script = name.split("-")[0]
    module = import_module(f"extras.{script}" if (ROOT / f"extras/{script}.py").exists() else script)
    return module, json.loads(Path(folder, "expected.json").read_text())


def numbers(line):
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line)]


@pytest.mark.parametrize("name", STORED)
def test_a_stored_run_evaluates_to_the_same_score_and_resumes(name, capsys):
    script, expected = unpack(name)
    before, logged = contents("run"), metrics("run")
    with pytest.raises(SystemExit, match="solorl-migrate run"):
        script.main(["--run-dir", "run"])
    migrate(["run"])
    for path, content in before.items():
        assert (kept if (kept := Path(f"{path}.old")).exists() else path).read_bytes() == content

    script.main(["--run-dir", "run", "--eval-only"])
    today = numbers(capsys.readouterr().out.splitlines()[-1])
    assert numbers(expected["evaluation"])
    for number in numbers(expected["evaluation"]):
        assert pytest.approx(number, rel=0.01, abs=0.011) in today  # another CPU rounds in other ways
    script.load_policy("run")

    script.main([*expected["flags"], "--run-dir", "run"])
    assert "not exact" not in capsys.readouterr().out
    lines = metrics("run")
    assert lines[: len(logged)] == logged
    assert lines[-1]["step"] == expected["resumed"][-1]["step"] > logged[-1]["step"]
    if not name.startswith(OTHER_DRAWS):
        assert [line["step"] for line in lines] == [line["step"] for line in expected["resumed"]]
        pairs = zip(lines[len(logged) :], expected["resumed"][len(logged) :], strict=True)
        line, released = next(pair for pair in pairs if any(tag.startswith("losses/") for tag in pair[0]))
        assert line == pytest.approx({tag: released[tag] for tag in line}, rel=0.01, abs=1e-3)


def test_every_script_and_format_has_a_stored_run():
    scripts = ("rad_sac", "dreamer", "c51_bsuite", "c51_sweep", "pearl", "bc_transformer", "genrl", "skewfit")
    assert {f"{script}-{number}" for script in scripts for number in "12"} <= {
        "-".join(name.split("-")[:2]) for name in STORED
    }


def test_a_kill_at_any_point_loses_nothing(monkeypatch):
    script, _ = unpack("rad_sac-2-robot", "unbroken")
    migrate(["unbroken"])
    expected = {path.relative_to("unbroken"): content for path, content in contents("unbroken").items()}
    script.main(["--run-dir", "unbroken/run"])
    for owner, name in ((Path, "rename"), (Path, "replace")):
        for number in range(1, 99):
            unpack("rad_sac-2-robot", folder := f"{name}-{number}")
            with monkeypatch.context() as patch:
                fail_at_call(patch, owner, name, number, Killed())
                try:
                    migrate([folder])
                    break
                except Killed:
                    pass
            with pytest.raises(SystemExit, match="solorl-migrate"):
                script.main(["--run-dir", f"{folder}/run"])
            migrate([folder])
            found = {path.relative_to(folder): content for path, content in contents(folder).items()}
            assert found.keys() == expected.keys()
            assert all(found[path] == expected[path] for path in found if path.suffix == ".old")
    assert number > 5
    script.main(["--run-dir", "replace-5/run"])
    assert_same_run("replace-5/run", "unbroken/run")


def test_a_current_run_is_left_alone_and_one_in_use_is_refused():
    unpack("rad_sac-2-robot")
    with FileLock("run/lock"), pytest.raises(SystemExit, match="in use"):
        migrate(["run"])
    migrate(["run/best.pt"])  # which takes its run along
    assert checkpoint("run")["format"] == 3
    before = contents("run")
    migrate(["run"])
    assert contents("run") == before


@pytest.mark.parametrize("name", [name for name in STORED if name.endswith("init_from")])
def test_a_lone_file_of_weights_is_upgraded_and_starts_a_new_run(name):
    script, expected = unpack(name)
    shutil.copy("run/checkpoint.pt", "source")
    with pytest.raises(SystemExit, match="solorl-migrate source"):
        script.main(expected["flags"])
    migrate(["source", "run"])
    assert Path("source.old").read_bytes() == Path("run/checkpoint.pt.old").read_bytes()
    torch.testing.assert_close(checkpoint(".", "source")["agent"], checkpoint("run")["agent"], rtol=0, atol=0)
    old_defaults = "--num-layers 1 --num-colours 0 --no-actor-layer-norm --data-augs crop"
    network = old_defaults.split() if name.startswith("rad_sac") else []
    with stopped_at(script, 0):
        script.main([*expected["flags"], *network, "--run-dir", "new"])
    source, started = checkpoint("run")["agent"], checkpoint("new", "checkpoint.previous.pt")["agent"]
    assert sum(started[key].equal(weight) for key, weight in source.items() if weight.ndim > 1) >= 3


@pytest.mark.parametrize("path", ["nowhere", "expected.json", "run/replay"])
def test_what_is_no_run_is_named_and_the_rest_is_upgraded(path):
    unpack("rad_sac-2-robot")
    with pytest.raises(SystemExit, match=f"^error: {path}: "):
        migrate([path, "run"])
    assert checkpoint("run")["format"] == 3


def test_weights_in_any_folder_of_a_run_get_its_settings():
    script, _ = unpack("rad_sac-2-robot")
    Path("run/kept").mkdir()
    migrate([shutil.copy("run/best.pt", "run/kept/good.pt")])
    assert script.load_policy("run/kept/good.pt").args == script.load_policy("run").args


def test_an_unfinished_run_without_its_replay_waits_for_it_unless_told_otherwise():
    script, _ = unpack("rad_sac-2-robot")
    shutil.rmtree("run/replay")
    before = contents("run")
    with pytest.raises(SystemExit, match="lacks some of its replay"):
        migrate(["run"])
    assert contents("run") == before
    migrate(["run", "--without-data"])
    script.main(["--run-dir", "run", "--eval-only"])
    assert Path("run/evaluations.jsonl").exists()


def test_relabelled_data_that_cannot_be_found_holds_up_the_upgrade():
    shutil.unpack_archive(ROOT / "tests/old_runs/offline/dreamer-2-exorl.zip")
    shutil.rmtree("exorl")
    with pytest.raises(SystemExit, match="lacks its data, exorl"):
        migrate(["run"])


def test_a_folder_of_runs_leaves_out_those_of_edited_scripts_and_goes_on_after_a_failure():
    for folder, name in dict(a="rad_sac-1-state", b="rad_sac-2-robot", c="rad_sac-2-robot").items():
        unpack(name, f"runs/{folder}")
    settings = Path("runs/a/run/args.json")
    settings.write_text(settings.read_text().replace("Puck", "Nowhere"))
    Path("runs/b/run/script.py").write_text("# my idea")
    with pytest.raises(SystemExit, match=r"runs/a/run: .*Nowhere"):
        migrate(["runs"])
    assert [checkpoint(f"runs/{folder}/run")["format"] for folder in "abc"] == [1, 2, 3]
    migrate(["runs/b/run"])
    assert checkpoint("runs/b/run")["format"] == 3
