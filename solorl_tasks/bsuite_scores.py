"""bsuite's CSV files, and its scores of them. A score measures regret during training."""

import csv
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from unittest import mock

from solorl_tasks import seeded

FIRST_SCORED_EPISODE = dict(deep_sea_stochastic=100, mnist=9_001, mnist_noise=9_001, mnist_scale=9_001)
MOST_BAD_EPISODES = dict(deep_sea=0.9, deep_sea_stochastic=0.8)  # as a share, in bsuite's `find_solution`


def write_csv(folder: Path, env_id: str, rows: list[dict[str, float]]) -> None:
    """Replaces the id's file, whole or not at all. Without rows, there is none."""
    from bsuite.logging.csv_logging import BSUITE_PREFIX, SAFE_SEPARATOR

    if not rows:
        return
    folder.mkdir(exist_ok=True)
    unfinished = folder / f"{BSUITE_PREFIX}{env_id.replace('/', SAFE_SEPARATOR)}.partial"
    with unfinished.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([rows[0], *(row.values() for row in rows)])
    unfinished.replace(unfinished.with_suffix(".csv"))


def is_solved(env_id: str, row: Any) -> bool:
    """By a line of its CSV file. A deep sea is scored by the first line that solves it, whatever follows."""
    name = env_id.split("/")[0]
    is_scored = name in MOST_BAD_EPISODES and row["episode"] >= FIRST_SCORED_EPISODE.get(name, 0)
    return is_scored and row["total_bad_episodes"] / row["episode"] < MOST_BAD_EPISODES[name]


def settled_ids(results: Any) -> set[str]:
    """Those whose score is final, from the data frame that bsuite's loader gives."""
    from bsuite.sweep import EPISODES

    rows = ((row["bsuite_id"], row) for row in results.to_dict("records"))
    return {env_id for env_id, row in rows if row["episode"] >= EPISODES[env_id] or is_solved(env_id, row)}


def bsuite_scores(results: Any) -> Any:
    """bsuite's own table of scores, a row per experiment, from the data frame that its loader gives."""
    import pandas as pd
    from bsuite.experiments import summary_analysis

    # It cannot score a run that was cut off before the episodes that count.
    last_episode = results.groupby("bsuite_env").episode.transform("max")
    results = results[(last_episode >= results.bsuite_env.map(FIRST_SCORED_EPISODE).fillna(0)).to_numpy()]
    # Its deep_sea analysis calls a method that pandas 2 removed.
    with mock.patch.object(pd.Series, "append", lambda first, second: pd.concat([first, second]), create=True):
        return summary_analysis.bsuite_score(results)


def score_folder(folder: Path, ids: Iterable[str], experiments: Iterable[str]) -> dict[str, float]:
    """The tags for these experiments' scores and their mean. It is partial unless all of `ids` are settled."""
    from bsuite.logging import csv_load

    if not any(folder.glob("*.csv")):
        return {}  # the budget ended before any episode did
    results, _ = csv_load.load_bsuite(str(folder))
    results = results[results.bsuite_env.isin(list(experiments))]
    if not (scores := {f"score/{row.bsuite_env}": float(row.score) for row in bsuite_scores(results).itertuples()}):
        return {}
    partial = not settled_ids(results).issuperset(ids)
    summary = dict(score=sum(scores.values()) / len(scores), ids=results.bsuite_id.nunique(), partial=partial)
    return scores | {f"bsuite/{name}": float(value) for name, value in summary.items()}


def describe(score: dict[str, float]) -> str:
    """An evaluation in a line, with its bsuite score if it has one."""
    if not (names := [tag.removeprefix("score/") for tag in score if tag.startswith("score/")]):
        return seeded.describe(score)
    total = f"bsuite score {score['bsuite/score']:.3f}{' (partial)' if score['bsuite/partial'] else ''}"
    ids = "1 id" if score["bsuite/ids"] == 1 else f"{score['bsuite/ids']:.0f} ids"
    if len(names) == 1:
        return f"{seeded.describe(score)}, {total} on {ids} of {names[0]}"
    return f"{total} on {ids} of {len(names)} experiments"
