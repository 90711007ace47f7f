#!/usr/bin/env bash
# Makes the runs behind results/genrl.csv, two at a time. Running it again resumes them.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for seed in 1 2; do
        echo "red-$seed --seed $seed"
    done
}

# Each learns a new policy in the frozen model of a run above.
later_runs() {
    for seed in 1 2; do
        same_model="--seed $seed --init-from runs/genrl/red-$seed --reset actor,critic"
        echo "blue-$seed $same_model --env-id morph/blue-circle-v0"
        echo "red-data-free-$seed $same_model --starts mix"
        echo "blue-data-free-$seed $same_model --env-id morph/blue-circle-v0 --starts mix"
        echo "red-no-aligner-$seed $same_model --no-aligner"
    done
}

for list in runs later_runs; do
    $list | sed 's|^|runs/genrl/|' | xargs -P 2 -L 1 python genrl.py --run-dir
done
python benchmarks/collect.py genrl runs/genrl
