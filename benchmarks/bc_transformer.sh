#!/usr/bin/env bash
# Makes the runs behind results/bc_transformer.csv. docs/sweeps.md has the options.
# The Gymnasium bodies need demonstrations, which take about an hour of one core:
#   for body in HalfCheetah Hopper Walker2d; do
#       python rad_sac.py --env-id $body-v5 --total-timesteps 4e5 --run-dir runs/rad_sac/demo-$body
#   done
#   python -m solorl_tools.record runs/rad_sac/demo-{HalfCheetah,Hopper,Walker2d} --out runs/demos --every-step --noise 0.1 --seed 0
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
    if [ -d runs/demos ]; then
        gymnasium_runs
    else
        echo "the Gymnasium bodies are left out until you record runs/demos: see the top of $0" >&2
    fi
}

gymnasium_runs() {
    for seed in 1 2 3; do
        data="--seed $seed --eval-every 0 --data-dir runs/demos"
        whole="$data --transitions 4e4 --policy-average 1000"
        echo "three-$seed $whole --total-timesteps 2.5e4"
        for body in halfcheetah hopper walker2d; do
            echo "mlp-$body-$seed $data/$body --transitions 4e4 --network mlp --learning-rate 1e-3 --max-tokens 8"
        done
        echo "two-$seed $whole --total-timesteps 6000 --test-pairs hopper/expert-v0"
        for episodes in 1 3 10; do
            few="$data/hopper --transitions ${episodes}000 --total-timesteps 2000"
            echo "hopper-scratch-$episodes-$seed $few"
            echo "hopper-tuned-$episodes-$seed $few --init-from @two-$seed"
        done
    done
}

runs | python -m solorl_tools.sweep bc_transformer.py --then "python benchmarks/collect.py bc_transformer {} --out {}" "$@"
