#!/usr/bin/env bash
# Makes the runs behind results/naf.csv, svi_classifier.csv and glimpse_lstm.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    for seed in 4 5 6; do
        echo "naf-column-$seed --seed $seed --env-id ArmColumn-v0"
        echo "naf-row-$seed --seed $seed --env-id ArmRow-v0"
        echo "naf-crossing-$seed --seed $seed --combine @naf-column-$seed @naf-row-$seed"
        echo "naf-pendulum-$seed --seed $seed --env-id Pendulum-v1 --num-eval-episodes 20"
    done
    for seed in 1 2 3; do
        for model in glimpse dense; do
            echo "glimpse_lstm-$model-$seed extras/glimpse_lstm.py --seed $seed --model $model"
        done
    done
    for seed in 1 2 3 4 5; do
        for mode in svi mle; do
            echo "svi_classifier-$mode-$seed extras/svi_classifier.py --seed $seed --mode $mode"
            echo "svi_classifier-$mode-warm-$seed extras/svi_classifier.py --seed $seed --mode $mode --warmup-updates 3000"
        done
    done
}

collect() {
    echo "set -- {}/$1-*/; test ! -d \"\$1\" || python benchmarks/collect.py $1 \"\$@\" --out \"\$1/..\""
}

runs | python -m solorl_tools.sweep extras/naf.py --folder runs/extras \
    --then "$(collect naf)" --then "$(collect svi_classifier)" --then "$(collect glimpse_lstm)" "$@"
