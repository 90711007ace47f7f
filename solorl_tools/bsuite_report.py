"""Turn a bsuite sweep into scores per experiment and per capability, and a radar plot.

python -m solorl_tools.bsuite_report runs/sweep
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from bsuite import sweep
from bsuite.experiments import summary_analysis
from bsuite.logging import csv_load, csv_logging
from matplotlib import style
from matplotlib.figure import Figure

from solorl_tasks.bsuite_scores import bsuite_scores, settled_ids


def load(folders: list[Path]) -> pd.DataFrame:
    pattern = f"{csv_logging.BSUITE_PREFIX}*.csv"
    if empty := [folder for folder in folders if not any(folder.rglob(pattern))]:
        sys.exit(f"error: no bsuite CSV file below {empty[0]}: give the run directories of a sweep")
    tables = []
    for parent in sorted({path.parent.resolve() for folder in folders for path in folder.rglob(pattern)}):
        try:
            tables.append(csv_load.load_one_result_set(str(parent)))
        except ValueError as error:
            sys.exit(f"error: a CSV file in {parent} is damaged ({error}): mend it or leave that run out")
    results = pd.concat(tables)
    for env_id, sources in results.groupby("bsuite_id").results_dir.unique().items():
        if len(sources) > 1:
            sys.exit(f"error: {sources[0]} and {sources[1]} both have {env_id}: report one sweep at a time")
    return results


def radar(capabilities: pd.Series, title: str, path: Path) -> None:
    """bsuite's own plot fails on current pandas. This keeps its floor of 0.05, which leaves a zero visible."""
    figure = Figure(figsize=(4.6, 4), layout="constrained")
    axes = figure.add_subplot(projection="polar")
    angles = np.linspace(0, 2 * np.pi, len(capabilities), endpoint=False)
    axes.fill(angles, capabilities.fillna(0).clip(lower=0.05), facecolor=("C0", 0.25), edgecolor="C0", linewidth=2)
    labels = [
        tag.replace("_", "\n") + ("\n(not run)" if np.isnan(score) else "") for tag, score in capabilities.items()
    ]
    axes.set_xticks(angles, labels)
    axes.tick_params(axis="x", pad=14)
    axes.set(ylim=(0, 1), yticks=[0.25, 0.5, 0.75, 1], title=title)
    figure.savefig(path, dpi=100)


def report(folders: list[Path], /, plot: Path = Path("bsuite_radar.png")) -> None:
    """Print a sweep's scores, and draw its radar plot.

    Args:
        folders: the run directories of one sweep, or folders that hold them
        plot: where the picture goes
    """
    results = load(folders)
    if (scores := bsuite_scores(results)).empty:
        sys.exit("error: these runs have too few episodes for a score: let them finish")
    capabilities = summary_analysis.ave_score_by_tag(scores, None).set_index("tag").score.sort_index()
    complete = len(settled_ids(results))
    title = f"mean of {len(scores)} experiments: {scores.score.mean():.3f}"
    title += f"\n(partial: {complete} of {len(sweep.SWEEP)} ids complete)" if complete < len(sweep.SWEEP) else ""
    for heading, column in (("experiment", scores.set_index("bsuite_env").score), ("capability", capabilities)):
        print(column.rename_axis(heading).to_string(float_format="{:.3f}".format, na_rep="not run"), end="\n\n")
    print(title)
    plot.parent.mkdir(parents=True, exist_ok=True)
    with style.context("default"):  # importing bsuite's analysis enlarges every label
        radar(capabilities, title, plot)


def main(argv: list[str] | None = None) -> None:
    tyro.cli(report, args=argv)


if __name__ == "__main__":
    main()
