import csv
import json
from pathlib import Path

import pytest
from runs import metrics

import bc_transformer
import collect
import dreamer
import rad_sac


def fake_run(folder, flags="", steps=(50, 100), tail=""):
    args = rad_sac.make_args(**rad_sac.parse_flags(f"--total-timesteps 100 {flags}".split()))
    Path(folder).mkdir(parents=True)
    Path(folder, "args.json").write_text(json.dumps(vars(args)))
    lines = [{"step": 1, "seconds": 0}] + [{"step": s, "seconds": s / 10, collect.SCORE: s * 2.0} for s in steps]
    Path(folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)


@pytest.mark.parametrize(
    ("bookkeeping", "flags"),
    [
        ("--domain-name finger --seed 4 --eval-every 7 --capture-video --threads 2", ""),
        ("", "--data-augs no_aug"),
        ("", "--encoder-type state"),
        ("", "--encoder-type state --frame-stack 3"),
        ("--domain-name cheetah", "--preset paper"),
        ("", "--no-standardise --updates-per-step 3"),
    ],
)
def test_the_variant_is_the_flags_that_matter(bookkeeping, flags):
    args = rad_sac.make_args(**rad_sac.parse_flags(f"{bookkeeping} {flags}".split()))
    assert collect.variant(rad_sac, vars(args)) == flags


def test_finished_runs_become_rows_and_a_plot(capsys):
    fake_run("runs/a", "--seed 2 --data-augs flip")
    fake_run("runs/deeper/broken", steps=[50], tail='{"step": 10')
    collect.main("rad_sac.py", [Path("runs"), Path("runs/a")], out=Path("out"))
    run = ["dm_control/cartpole-swingup-v0", "--data-augs flip", "2"]
    assert list(csv.reader(Path("out/rad_sac.csv").read_text().splitlines())) == [
        ["env_id", "variant", "seed", "step", "seconds", "metric", "value"],
        [*run, "50", "5.0", "eval/episodic_return", "100.0"],
        [*run, "100", "10.0", "eval/episodic_return", "200.0"],
    ]
    assert Path("out/rad_sac.png").read_bytes().startswith(b"\x89PNG")
    assert "broken" in capsys.readouterr().out


def test_dreamer_also_keeps_its_training_return_over_the_last_tenth():
    fake_run("run", steps=[])
    Path("run/args.json").write_text(json.dumps(vars(dreamer.make_args(total_timesteps=100))))
    lines = [{"step": step, "seconds": 1, collect.EXPLORING: step} for step in (90, 95, 100)]
    lines[-1][collect.SCORE] = 7
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert [row[-2:] for row in collect.read_run(dreamer, Path("run"))] == [
        (collect.SCORE, 7),
        (collect.EXPLORING, 97.5),
    ]


def test_a_run_from_before_a_setting_has_the_variant_that_behaves_as_it_did():
    fake_run("old")
    settings = json.loads(Path("old/args.json").read_text())
    del settings["gamma"]
    Path("old/args.json").write_text(json.dumps(settings))
    fake_run("new", "--seed 2")
    fake_run("changed", "--gamma 0.5")
    collect.main("rad_sac", [Path()], out=Path())
    assert {row[1:3] for row in collect.read_csv(Path("rad_sac.csv"))} == {("", 1), ("", 2), ("--gamma 0.5", 1)}


@pytest.mark.parametrize("second", ["the same", "edited"])
def test_runs_of_different_code_are_pointed_out(second, capsys):
    for seed, code in enumerate(["the same", second]):
        fake_run(f"runs/{seed}", f"--seed {seed}")
        Path(f"runs/{seed}/script.py").write_text(code)
    collect.main("rad_sac", [Path("runs")], out=Path())
    assert ("2 versions of the code" in capsys.readouterr().out) == (second == "edited")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_adding_keeps_other_runs_and_replaces_the_same_one(encoding):
    fake_run("old/a", "--seed 1")
    fake_run("old/b", "--seed 2")
    fake_run("new/b", "--seed 2", steps=[100])
    collect.main("rad_sac", [Path("old")], out=Path())
    Path("rad_sac.csv").write_text(Path("rad_sac.csv").read_text() + "\n", encoding, newline="\r\n")
    collect.main("rad_sac", [Path("new")], out=Path(), add=True)
    assert [(row.seed, row.step) for row in collect.read_csv(Path("rad_sac.csv"))] == [(1, 50), (1, 100), (2, 100)]


@pytest.mark.parametrize(
    ("script", "folder", "cause"),
    [
        ("rad_sac", "twins", "same task"),
        ("rad_sac", "early", "no finished run"),
        ("rad_sac", "garbled", "damaged"),
        ("rad_sac", "absent", "not a folder"),
        ("nonesuch", "twins", "nonesuch"),
    ],
)
def test_bad_input_writes_nothing(script, folder, cause):
    fake_run("twins/a")
    fake_run("twins/b")
    fake_run("early", steps=[])
    fake_run("garbled", tail="oops\n")
    with pytest.raises(SystemExit, match=cause):
        collect.main(script, [Path(folder)], out=Path("out"))
    assert not Path("out").exists()


def test_a_script_with_other_scores_gives_their_curves_and_its_references():
    bc_transformer.main(["--preset", "debug", "--run-dir", "run"])
    collect.main("bc_transformer", [Path("run")], out=Path())
    rows = collect.read_csv(Path("bc_transformer.csv"))
    held_out = "eval_new_body/normalized_distance"
    logged = [(line["step"], round(line[held_out], 3)) for line in metrics("run") if held_out in line]
    assert len(logged) == 2
    assert [(row.step, row.value) for row in rows if row.metric == held_out] == logged
    assert [row.step for row in rows if row.metric == "random/success_rate"] == [200]
    assert not [row for row in rows if "_pairs" in row.metric]
