"""Draw the default rad_sac.py's curves from pixels beside DrQ's, and print the tasks' pooled score.

python benchmarks/rad_curves.py
"""

import csv
from collections import defaultdict
from pathlib import Path

import numpy as np
import tyro

from collect import read_csv
from solorl_tools.figures import Line, draw_curves
from solorl_tools.intervals import estimate
from solorl_tools.report import Names
from solorl_tools.scripts import SCORE

RESULTS = Path(__file__).parent / "results"


def main(out: Path = Path(__file__).parent.parent / "docs" / "images" / "rad_sac.png") -> None:
    published: dict[str, list[list[float]]] = defaultdict(list)
    with (RESULTS / "drq_curves.csv").open(newline="") as file:
        for point in csv.DictReader(file):
            published[point["env_id"]].append([float(point[name]) for name in ("step", "value", "lowest", "highest")])
    scores: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in read_csv(RESULTS / "rad_sac.csv"):
        if row.env_id in published and not row.variant and row.metric == SCORE:
            scores[row.env_id][row.step].append(row.value)
    lines, last_returns = [], []
    for task, by_step in scores.items():
        steps = sorted(by_step)
        returns = np.array([by_step[step] for step in steps])  # [steps, seeds, in their order]
        last_returns.append(returns[-1])
        iqm, low, high = estimate(returns)
        panel = f"{Names.short(task)} ({returns.shape[1]} seeds)"
        lines.append(Line(panel, "return", "rad_sac.py: IQM and 95% interval", steps, iqm, (low, high)))
        drq_steps, mean, lowest, highest = np.transpose(published[task])
        label = "DrQ: mean and range of 10 seeds"
        lines.append(Line(panel, "return", label, drq_steps, mean, (lowest, highest), dashed=True))
    draw_curves(lines, "environment steps", out, paper_width=6.75)
    out.with_suffix(".pdf").unlink()

    seeds = min(map(len, last_returns))  # or a task with more seeds would weigh more
    iqm, low, high = estimate(*(returns[:seeds] for returns in last_returns))
    print(f"IQM of {len(last_returns)} tasks x {seeds} seeds: {iqm:.0f} (95% interval {low:.0f} to {high:.0f})")


if __name__ == "__main__":
    tyro.cli(main)
