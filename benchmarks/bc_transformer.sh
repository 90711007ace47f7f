#!/usr/bin/env bash
# Makes the runs behind results/bc_transformer.csv, two at a time. Running it again resumes them.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    echo "mixed --env-id arms+ants"
    for seed in 1 2 3; do
        echo "arms-$seed --seed $seed"
        echo "mlp-$seed --seed $seed --network mlp --learning-rate 1e-3"
        echo "v1-$seed --seed $seed --goals v1"
    done
    for rows in 100 250 600; do
        for seed in 1 2 3; do
            few="--seed $seed --env-id ant4-missing/reach --transitions $rows --total-timesteps 500"
            echo "scratch-$rows-$seed $few"
            echo "tuned-$rows-$seed $few --init-from runs/bc_transformer/mixed"  # needs mixed
        done
    done
}

runs | sed 's|^|runs/bc_transformer/|' | xargs -P 2 -L 1 python bc_transformer.py --run-dir
python benchmarks/collect.py bc_transformer runs/bc_transformer
