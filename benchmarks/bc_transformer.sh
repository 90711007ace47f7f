#!/usr/bin/env bash
# Makes the runs behind results/bc_transformer.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    echo "mixed --env-id arms+ants"
    for seed in 1 2 3; do
        echo "arms-$seed --seed $seed"
        echo "mlp-$seed --seed $seed --network mlp --learning-rate 1e-3"
        echo "pushers-$seed --seed $seed --env-id pushers --eval-every 0"
        echo "worms-$seed --seed $seed --env-id worms --eval-every 0"
        echo "v1-$seed --seed $seed --goals v1"
    done
    for rows in 100 250 600; do
        for seed in 1 2 3; do
            few="--seed $seed --env-id ant4-missing/reach --transitions $rows --total-timesteps 500"
            echo "scratch-$rows-$seed $few"
            echo "tuned-$rows-$seed $few --init-from @mixed"
        done
    done
}

runs | python -m solorl_tools.sweep bc_transformer.py --then "python benchmarks/collect.py bc_transformer {} --out {}" "$@"
