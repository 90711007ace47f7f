#!/usr/bin/env bash
# Makes the runs behind results/genrl.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

runs() {
    blue="--env-id morph/blue-circle-v0" new_policy="--reset actor,critic"
    for seed in 1 2 3 4 5; do
        same_model="--seed $seed --init-from @red-$seed $new_policy"
        echo "red-$seed --seed $seed"
        echo "blue-$seed $same_model $blue"
        echo "red-data-free-$seed $same_model --starts mix"
        echo "blue-data-free-$seed $same_model $blue --starts mix"
        echo "red-no-aligner-$seed $same_model --no-aligner"
    done
    if [ ! -e runs/cartpole/aside.mp4 ]; then
        echo "the cartpole runs are left out until you run: python benchmarks/genrl_cartpole.py runs/cartpole" >&2
        return
    fi
    encoder="--encoder facebook/dinov2-small --encoder-size 56 --embed-every 8"
    centre="--prompt-file runs/cartpole/centre.mp4"
    for seed in 1 2 3 4 5; do
        echo "cartpole-$seed --seed $seed --data-dir runs/cartpole/episodes $encoder $centre"
    done
    echo "cartpole-aside --init-from @cartpole-1 $new_policy --prompt-file runs/cartpole/aside.mp4"
    echo "cartpole-detached --init-from @cartpole-1 $new_policy $centre --detach-actor-input"
}

runs | python -m solorl_tools.sweep genrl.py --then "python benchmarks/collect.py genrl {} --out {}" "$@"
