"""Draw the default rad_sac.py's curves from pixels beside DrQ's scores, from the committed results.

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
    with (RESULTS / "drq.csv").open(newline="") as file:
        published = {row["env_id"]: float(row["value"]) for row in csv.DictReader(file)}
    scores: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in read_csv(RESULTS / "rad_sac.csv"):
        if row.env_id in published and not row.variant and row.metric == SCORE:
            scores[row.env_id][row.step].append(row.value)
    lines = []
    for task, by_step in scores.items():
        steps = sorted(by_step)
        returns = np.array([by_step[step] for step in steps])  # [steps, seeds]
        iqm, low, high = estimate(returns)
        panel = f"{Names.short(task)} ({returns.shape[1]} seed{'s' * (returns.shape[1] > 1)})"
        lines.append(Line(panel, "return", "rad_sac.py: IQM and 95% interval", steps, iqm, (low, high)))
        lines.append(Line(panel, "return", "DrQ at 100k steps", None, [published[task]], ([], []), dashed=True))
    draw_curves(lines, "environment steps", out, paper_width=6.75)
    out.with_suffix(".pdf").unlink()


if __name__ == "__main__":
    tyro.cli(main)
