import csv
import importlib
import json
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from solorl_tools import report
from solorl_tools.intervals import estimate, improvement
from solorl_tools.reference_csv import read_reference
from solorl_tools.scripts import MAY_CHANGE, SCORE, SCRIPTS


def fake_run(folder, scores, tail="", metric=SCORE, **settings):
    """The scores are by step, and a step takes 6 seconds."""
    Path("runs", folder).mkdir(parents=True)
    defaults = dict(exp_name="agent", env_id="maze", seed=1, total_timesteps=max(scores, default=1), run_dir=folder)
    Path("runs", folder, "args.json").write_text(json.dumps(defaults | dict(lr=1, width=8) | settings))
    lines = [{"step": step, "seconds": 6 * step, SCORE: 0, metric: score} for step, score in scores.items()]
    Path("runs", folder, "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + tail)


@pytest.fixture
def drawn(monkeypatch):
    """Each plot's lines, in place of the picture."""
    plots = {}
    monkeypatch.setattr(report, "draw_curves", lambda lines, _, path, __: plots.update({path.stem: lines}))
    return plots


def run_report(flags=""):
    report.main(["runs", "--out", "out", *flags.split()])
    return Path("out/report.md").read_text()


def table(*columns, name="scores"):
    rows = csv.DictReader(Path(f"out/{name}.csv").read_text().splitlines())
    return [tuple(row[column] for column in columns) for row in rows]


def test_the_bookkeeping_settings_are_those_of_the_scripts():
    scripts = [importlib.import_module(name) for name in SCRIPTS]
    free = set().union(*(script.MAY_CHANGE | script.ALSO_MAY_CHANGE for script in scripts))
    assert free - {"data_dir", "mnist_dir"} <= MAY_CHANGE  # data may move, but other data is another experiment


def test_the_interval_resamples_runs_within_each_task():
    assert estimate(np.zeros(4), np.ones(4)) == (0.5, 0.5, 0.5)
    iqm, low, high = estimate(np.random.default_rng(0).normal(size=400))
    # The 25%-trimmed mean of a standard normal has a standard error of 1.09 / sqrt(n).
    assert (iqm - low, high - iqm) == pytest.approx([1.96 * 1.09 / 20] * 2, rel=0.2)


def test_seeds_are_grouped_by_the_setting_that_differs():
    for seed, score in enumerate([-90, 2, 4, 500]):
        fake_run(f"base-{seed}", {10: 0, 20: score}, seed=seed, device=f"cuda:{seed}")
    fake_run("deeper/fast", {10: 1, 20: 7}, lr=2, width=16)
    text = run_report()
    assert table("group", "runs", "step", "seconds", "iqm", "mean") == [
        ("lr=1", "4", "20", "120", "3", "104"),
        ("lr=2", "1", "20", "120", "7", "7"),
    ]
    assert "| maze | lr=1 | 4 | 20 | 2.00 | 3 | -90 to 500 |\n| maze | lr=2 | 1 | 20 | 2.00 | 7 |  |" in text
    assert "also differ between groups: width" in text
    assert all(Path(f"out/{name}.png").read_bytes().startswith(b"\x89PNG") for name in ("steps", "time"))


@pytest.mark.parametrize("chosen", [False, True])
def test_a_label_is_the_setting_that_was_chosen_and_not_one_that_follows_from_it(drawn, chosen):
    for augs, width in (("crop", 26), ("cutout_color", 24)):
        fake_run(augs, {10: 1}, width=width, augs=augs)
        if chosen:
            Path("runs", augs, "chosen.json").write_text(json.dumps(dict(augs=augs)))
    run_report()
    assert table("group") == [("augs=crop",), ("augs=cutout_color",)]


def test_a_chosen_number_labels_a_group_though_an_earlier_setting_follows_from_it(drawn):
    for width in (8, 16):
        fake_run(str(width), {10: 1}, lr=1 / width, width=width)
        Path(f"runs/{width}/chosen.json").write_text(json.dumps(dict(width=width)))
    run_report()
    assert sorted(table("group")) == [("width=16",), ("width=8",)]


def test_a_flag_that_is_no_setting_labels_the_groups_that_it_makes(drawn):
    for size, width in (("1M", 8), ("12M", 16)):
        fake_run(size, {10: 1}, width=width)
        Path(f"runs/{size}/chosen.json").write_text(json.dumps(dict(size=size, domain_name="maze")))
    run_report()
    assert sorted(table("group")) == [("size=12M",), ("size=1M",)]


def test_a_presets_default_for_one_task_does_not_split_it_though_another_run_chose_that_setting(drawn):
    for task, augs in (("maze", "translate"), ("walk", "crop")):
        fake_run(f"paper-{task}", {10: 1}, env_id=task, preset="paper", augs=augs)
        fake_run(f"fast-{task}", {10: 1}, env_id=task, preset="fast", augs="crop")
        Path(f"runs/fast-{task}/chosen.json").write_text('{"augs": "crop"}')
    run_report()
    assert table("group") == [("preset=fast",), ("preset=paper",)] * 3


def test_renaming_reaches_the_figures_and_tables_and_sets_the_order(drawn):
    for lr in (1, 2):
        fake_run(str(lr), {10: lr}, lr=lr, env_id="dm_control/maze-easy-v0")
    text = run_report("--rename lr=2 Ours lr=1 Base maze-easy Maze return reward lr=3 Late")
    assert "nothing called 'lr=3'" in text
    assert "| method | Maze |\n| --- | --- |\n| Ours | 2 |\n| Base | 1 |" in text
    assert [line[:3] for line in drawn["steps"]] == [("Maze", "reward", "Ours"), ("Maze", "reward", "Base")]
    assert table("env_id", "group")[0] == ("dm_control/maze-easy-v0", "Ours")


def test_the_chance_of_improvement_is_the_mean_over_tasks_of_mann_and_whitneys_share():
    rng = np.random.default_rng(0)
    first, second = ([rng.integers(6, size=size) + lead for size in (5, 8)] for lead in (1, 0))
    shares = [stats.mannwhitneyu(*pair).statistic / len(pair[0]) ** 2 for pair in zip(first, second, strict=True)]
    chance, low, high = improvement(first, second)
    assert low < chance == pytest.approx(np.mean(shares))
    assert chance < high


@pytest.mark.parametrize(
    ("metric", "pair"), [("success", ("lr=2", "lr=1")), ("eval/normalized_distance", ("lr=1", "lr=2"))]
)
def test_the_better_group_is_named_first_and_a_smaller_distance_is_better(drawn, metric, pair):
    for lr, scores in ((1, (1, 3)), (2, (3, 4))):
        for seed, score in enumerate(scores):
            fake_run(f"{lr}-{seed}", {10: score}, metric=metric, lr=lr, seed=seed)
    run_report(f"--metric {metric}")
    assert table("group", "improves_on", "probability", name="improvement") == [(*pair, "0.875")]


def evaluated(folder, score, step=10, **changes):
    line = dict(step=step, weights="checkpoint.pt", env_id="maze", seed=1) | changes | {SCORE: score}
    with Path("runs", folder, "evaluations.jsonl").open("a") as file:
        print(json.dumps(line), file=file)


def test_evaluations_become_a_table_of_method_against_condition():
    for seed, score in ((1, 100), (2, 300)):
        fake_run(str(seed), {10: score}, seed=seed, env_kwargs='{"size": 2}', num_eval_episodes=10)
        evaluated(str(seed), 999, env_kwargs='{"size": 2, "fog": "hard"}')  # which the next one replaces
        evaluated(str(seed), 50, env_kwargs='{"fog": "hard", "size": 2}', num_eval_episodes=20)
        evaluated(str(seed), 0, env_kwargs='{"fog": "hard", "size": 2}', num_eval_episodes=1)  # as for a video
        evaluated(str(seed), 0, seed=seed, num_eval_episodes=1)
    evaluated("1", 90, env_id="painted", env_kwargs='{"trained_camera_id": 1}')
    evaluated("2", 7, step=5, env_id="painted", env_kwargs="{}")
    text = run_report()
    assert table("condition", "runs", "iqm", "kept", name="conditions") == [
        ("as trained", "2", "200", "1"),
        ("env_id=painted", "1", "90", "0.9"),
        ("fog=hard", "2", "50", "0.25"),
    ]
    for part in ("| maze | fog=hard | 25 |", "runs/2 that are not of step 10", "Only 1 of the runs"):
        assert part in text
    assert b"/MediaBox [ 0 0 234 " in Path("out/conditions.pdf").read_bytes()  # 3.25 inches
    for path in Path("runs").glob("*/evaluations.jsonl"):
        path.unlink()
    run_report()
    assert not list(Path("out").glob("conditions.*"))


def test_long_names_stay_apart_and_inside_the_figure_of_conditions(drawn, monkeypatch):
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    task = "a-maze-with-a-long-name-and-many-more-walls-than-most-mazes-have"
    fake_run("a", {10: 8}, env_id=task, env_kwargs="{}")
    for number in range(8):
        looks = dict(background="hard", background_dir=f"scenes/holiday/{number}", camera="easy")
        evaluated("a", number, env_id=task, env_kwargs=json.dumps(looks))
    run_report()
    assert len(figures) == 2
    for figure in figures:
        figure.draw_without_rendering()
        (axes,) = figure.axes
        boxes = [text.get_window_extent() for text in (*axes.get_yticklabels(), axes.title)]
        assert len(boxes) == 10
        assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
        assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())


def test_a_condition_in_which_a_group_was_trained_has_its_training_score(drawn):
    fake_run("plain", {10: 8}, env_kwargs="{}")
    fake_run("coloured", {10: 6}, env_kwargs='{"colours": "hard"}')
    evaluated("plain", 1, env_kwargs='{"colours": "hard"}')
    evaluated("coloured", 7, env_kwargs='{"colours": "none"}')
    assert "| maze | colours=hard | 1 | 6 |\n| maze | colours=none | 8 | 7 |" in run_report()


def test_a_row_is_one_condition_however_its_groups_were_trained(drawn):
    both = '{"colours": "hard", "camera": "hard"}'
    for score, (name, looks) in enumerate(dict(a="{}", b='{"colours": "hard"}', c=both).items(), 7):
        fake_run(name, {10: score}, env_kwargs=looks)
    evaluated("a", 1, env_kwargs='{"camera": "hard"}')
    evaluated("b", 2, env_kwargs='{"colours": "none", "camera": "hard"}')
    evaluated("b", 3, env_kwargs=both)
    run_report()
    assert sorted(table("iqm", "condition", name="conditions")) == [
        ("1", "camera=hard, colours=none"),
        ("2", "camera=hard, colours=none"),
        ("3", "camera=hard, colours=hard"),
        ("7", "as trained"),
        ("8", "as trained"),
        ("9", "as trained"),
        ("9", "camera=hard, colours=hard"),
    ]


def test_another_seeds_episodes_join_those_of_the_runs_own_evaluation(drawn):
    fake_run("a", {10: 100}, env_kwargs="{}", num_eval_episodes=10)
    evaluated("a", 20, seed=7, num_eval_episodes=30)
    evaluated("a", 10, env_kwargs='{"camera": "hard"}')
    run_report()
    assert table("iqm", "kept", name="conditions") == [("40", "1"), ("10", "0.25")]
    rows = [r"\multicolumn{2}{@{}l}{\emph{maze}} \\", r"as trained & 40 \\", r"camera=hard & 10 \\"]
    assert "\n".join(rows) in Path("out/conditions.tex").read_text()


def test_a_name_is_no_command_in_latex(drawn):
    fake_run("a", {10: -2}, exp_name=r"[a]--b \input{x} 5% & $_^")
    fake_run("b", {10: -4}, exp_name=r"[a]--b \input{x} 5% & $_^", seed=2)
    run_report()
    name = r"{[}a{]}-{}-b \textbackslash{}input\{x\} 5\% \& \$\_\textasciicircum{}"
    assert name + r" & $-$3 {\scriptsize [$-$4, $-$2]} \\" in Path("out/scores.tex").read_text()


def test_group_by_pools_the_other_settings_and_says_so(drawn):
    for seed in (1, 2):
        fake_run(f"tuned-{seed}", {10: seed}, seed=seed, init_from=f"pretrained-{seed}")
    assert "differ within a group: init_from" in run_report("--group-by exp-name")
    assert table("group", "runs") == [("agent", "2")]


def test_older_runs_join_those_that_leave_a_new_option_empty(drawn):
    fake_run("old", {10: 1})
    fake_run("new", {10: 3}, seed=2, init_from=None, obs_keys=[], env_kwargs={})
    fake_run("tuned", {10: 9}, init_from="old")
    assert "differ" not in run_report()
    assert table("group", "runs", "iqm") == [("agent", "2", "2"), ("init_from=old", "1", "9")]


def test_older_runs_are_kept_apart_from_a_new_value_with_the_flags_that_pool_them(drawn):
    fake_run("old", {10: 1})
    fake_run("new", {10: 3}, seed=2, decay=0)
    fake_run("fast", {10: 9}, lr=2, decay=0)
    assert "older than decay, and are kept apart. If they are the same experiment, give --group-by lr." in run_report()
    assert table("runs") == [("1",)] * 3
    run_report("--group-by lr")
    assert table("group", "iqm") == [("lr=1", "2"), ("lr=2", "9")]


def test_runs_of_an_edited_script_are_kept_apart_and_can_be_pooled(drawn):
    fake_run("unrecorded", {10: 5}, seed=2)
    fake_run("before", {10: 1})
    Path("runs/before/script.py").write_text("before")
    assert "versions" not in run_report()
    fake_run("edited", {10: 3})
    Path("runs/edited/script.py").write_text("edited")
    assert "kept apart. If the edit changed no result, give --group-by exp_name." in run_report()
    assert sorted(table("iqm")) == [("1",), ("3",), ("5",)]
    run_report("--group-by script.py")
    assert sorted(table("iqm")) == [("1",), ("3",), ("5",)]
    assert "2 versions of the code: to compare those" in run_report("--group-by exp_name")
    assert table("runs") == [("2",)]


def test_uneven_steps_are_interpolated_and_never_extrapolated(drawn):
    fake_run("a", {10: 10, 30: 30})
    fake_run("b", {20: 40, 40: 80}, seed=2)
    assert "end at steps 30 to 40" in run_report()
    assert table("step", "iqm", name="curves") == [("20", "30"), ("30", "45")]
    assert [list(drawn[name][0].x) for name in ("steps", "time")] == [[20, 30], [2, 3]]


def test_runs_that_share_no_step_give_their_last_scores(drawn):
    fake_run("a", {10: 1})
    fake_run("b", {20: 3}, seed=2)
    assert "share no step" in run_report()
    assert table("step", "iqm") == [("15", "2")]


def test_every_run_that_is_left_out_is_named_with_its_cause(drawn):
    fake_run("good", {10: 1, 20: 2}, tail='{"step": 2')
    fake_run("repeat", {10: 1, 30: 3}, total_timesteps=40)
    fake_run("early", {10: 50}, seed=2, total_timesteps=20)
    fake_run("garbled", {20: 50}, seed=3, tail="[]\n")
    fake_run("new", {}, seed=4)
    fake_run("diverged", {10: 1, 20: float("nan")}, seed=5)
    fake_run("foreign", {20: 50})
    Path("runs/foreign/args.json").write_text("{")
    fake_run("alone", {10: 9}, lr=2, total_timesteps=20)
    text = run_report()
    assert table("group", "runs", "step", "iqm") == [("lr=1", "1", "20", "2"), ("lr=2", "1", "10", "9")]
    for note in (
        "half-written last line of runs/good",
        "repeat: it has the settings and seed of runs/good",
        "early: it has not finished",
        "line 2 of runs/garbled",
        "new: it has no eval",
        f"diverged: its {SCORE} is not finite",
        "foreign: its args.json",
        "No run of lr=2 on maze has finished",
    ):
        assert note in text


def test_a_chosen_step_takes_every_run_that_reached_it(drawn):
    fake_run("finished", {10: 0, 30: 4})
    fake_run("running", {10: 0, 20: 6}, seed=2, total_timesteps=30)
    fake_run("short", {10: 50}, seed=3)
    assert "short: it ends before --step" in run_report("--step 2e1")
    assert table("runs", "step", "iqm") == [("2", "20", "4")]


@pytest.mark.parametrize(("other_end", "step"), [(10, "10"), (20, "")])
def test_tasks_are_pooled_on_one_scale_whatever_their_own_defaults(drawn, other_end, step):
    for seed in (1, 2):
        fake_run(f"maze-{seed}", {10: 2}, seed=seed)
        fake_run(f"walk-{seed}", {other_end: 900}, seed=seed, env_id="walk", width=64)
    fake_run("partial", {10: 0}, lr=2)
    assert "lack any of the 2 tasks" in run_report("--bounds maze 1 5 walk 0 1200")
    assert table("env_id", "group", "step", "iqm", "low")[3:] == [("all tasks", "lr=1", step, "0.5", "0.5")]


def test_a_script_is_judged_by_its_own_main_score(drawn):
    fake_run("a", {10: 0.25}, metric="eval/normalized_distance")
    run_report()
    assert table("metric", "iqm") == [("eval/normalized_distance", "0.25")]


@pytest.mark.parametrize(
    ("env_id", "metric"), [("bsuite", "bsuite/score"), ("catch,bandit/0", "bsuite/score"), ("catch/0,catch/3", SCORE)]
)
def test_several_bsuite_experiments_are_judged_by_their_total(drawn, env_id, metric):
    fake_run("a", {10: 0.25}, metric="bsuite/score", env_id=env_id)
    run_report()
    assert table("metric") == [(metric,)]


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1+1", "@SUM(A1)"])
def test_a_name_is_no_formula_in_the_csv_files(drawn, name):
    fake_run("a", {10: -2}, exp_name=name, env_id=name)
    run_report()
    for file in ("scores", "curves"):
        assert table("env_id", "group", "iqm", name=file) == [(f"'{name}", f"'{name}", "-2")]


def test_a_name_is_no_markup_in_the_report_or_its_plots(capsys):
    name, escaped = "<b>|*a* _b_ c__d [e](f) $^$", r"&lt;b&gt;\|\*a\* \_b\_ c__d \[e\](f) \$^\$"
    fake_run("a", {10: 1}, metric=name, exp_name=name, env_id=name)
    fake_run(name, {})
    report.main(["runs", "--out", "out", "--metric", name])
    text = Path("out/report.md").read_text()
    for part in (f"# {escaped}\n", f"| {escaped} | {escaped} | 1 |", f"- Left out runs/{escaped}:"):
        assert part in text
    assert f"Left out runs/{name}:" in capsys.readouterr().out


def test_references_are_drawn_as_curves_or_levels(drawn):
    fake_run("a", {10: 1, 20: 2})
    Path("ours.csv").write_text(
        "env_id,variant,seed,step,seconds,metric,value\n"
        + "".join(f"maze,,{seed},{step},60,{SCORE},{seed * step}\n" for seed in (1, 3) for step in (30, 10))
        + f"maze,,1,30,60,other,999\nwalk,,1,30,60,{SCORE},999\nmaze,,1,40,60,{SCORE},\n"
    )
    Path("paper.csv").write_text("Task,Method,Score\nmaze,DrQ,868\n")
    text = run_report("--reference ours.csv paper.csv")
    assert "no run has: walk" in text
    assert "lack a step or a value: 8" in text
    assert [(line.label, line.x is None, list(line.y)) for line in drawn["steps"] if line.dashed] == [
        ("ours.csv", False, [20, 60]),
        ("paper.csv DrQ", True, [868]),
    ]


@pytest.mark.parametrize("spelling", ["1.0", "1,0", "01", "1.00E+00"])
def test_a_seed_is_one_seed_however_it_is_spelt(drawn, spelling):
    fake_run("a", {10: 1})
    Path("ref.csv").write_text(f"seed;step;value\n1;10;2\n{spelling};20;4\n")
    run_report("--reference ref.csv")
    assert table("group", "runs", "step", "iqm")[1] == ("ref.csv", "1", "20", "4")


@pytest.mark.parametrize(
    "line", ["Total,,,,6", "GRAND TOTAL,a,1,10,6", "maze,Subtotal,1,10,6", "maze,a,Mean,10,6", "maze,a,1,Average,6"]
)
def test_a_line_that_sums_up_others_is_no_task_seed_or_method(drawn, line):
    fake_run("a", {10: 1})
    scores = "task,method,seed,step,score\nmaze,a,1,10,2\nmaze,a,2,10,4\nmaze,Average,mean,10,9\n"
    Path("ref.csv").write_text(scores + line)
    assert "totals or averages: 5." in run_report("--reference ref.csv")
    assert table("group", "runs", "iqm")[1:] == [("ref.csv Average", "1", "9"), ("ref.csv a", "2", "3")]


@pytest.mark.parametrize(
    ("content", "decimal"),
    [
        (b"Wall time,Step,Value\n1.7e9,100000,1234.5\n", None),
        ('Résultats publiés\r\n\r\n,Steps, Return \r\n,"100,000","1,234.5"\r\n,,\r\n'.encode("cp1252"), None),
        ("sep=;\nstep;value\n100.000;1234,5\n".encode("utf-8-sig"), None),
        ("step\treward\n100k\t1\N{NO-BREAK SPACE}234,50\n".encode("utf-16"), None),
        (b"step;value\n100.000;12345e-1\n", ","),
    ],
)
def test_a_reference_may_come_from_a_spreadsheet(content, decimal):
    Path("sheet.csv").write_bytes(content)
    assert [point[:2] for point in read_reference(Path("sheet.csv"), decimal)[0]] == [(1234.5, 100_000)]


@pytest.mark.parametrize(
    ("flags", "reference", "cause"),
    [
        ("--metric eval/return", "", f"try {SCORE}"),
        ("--group-by widht", "", "try width"),
        ("--step 5", "", "raise --step"),
        ("--rename maze walk", "", "two things would be called 'walk'"),
        ("--width 240", "", "in inches"),
        ("--bounds maze 0 1", "", "add walk"),
        ("--reference absent.csv", "", "absent.csv"),
        ("--reference ref.csv", "x,y\n1,2", "no line names the columns"),
        ("--reference ref.csv", "step,value\n1,2", "add an env_id column"),
        ("--reference ref.csv", "task;value\nmaze;1,234", "1,234 on line 2 .* --decimal"),
        ("--reference ref.csv", "task,value\nmaze,868 ± 10", "line 2"),
        ("--reference ref.csv", "task,value\nmaze,1,5", "more cells"),
        ("--reference ref.csv", "task,value\nmaze,1\nmaze,2", "line 3 is a second score"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(flags, reference, cause):
    fake_run("a", {10: 1})
    fake_run("b", {10: 1}, env_id="walk")
    Path("ref.csv").write_text(reference)
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        run_report(flags)
    assert not Path("out").exists()
