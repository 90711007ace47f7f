#!/usr/bin/env bash
# Makes the runs behind results/genrl.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for seed in 1 2; do
        echo "red-$seed --seed $seed"
        # Each of these learns a new policy in that run's frozen model.
        same_model="--seed $seed --init-from @red-$seed --reset actor,critic"
        echo "blue-$seed $same_model --env-id morph/blue-circle-v0"
        echo "red-data-free-$seed $same_model --starts mix"
        echo "blue-data-free-$seed $same_model --env-id morph/blue-circle-v0 --starts mix"
        echo "red-no-aligner-$seed $same_model --no-aligner"
    done
}

runs | python benchmarks/sweep.py genrl.py --then "python benchmarks/collect.py genrl {} --out {}" "$@"
