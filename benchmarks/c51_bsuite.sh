#!/usr/bin/env bash
# Makes the runs behind results/c51_bsuite.csv. docs/sweeps.md has the options.
set -euo pipefail
cd "$(dirname "$0")/.."

ensemble="--agent dqn --ensemble-size 10 --prior-scale 5 --no-adaptive-support --start-e 0 --end-e 0"
ensemble+=" --frame-stack 1 --n-step 1 --train-frequency 2 --target-network-frequency 8 --stop-when-solved"

runs() {
    for experiment in {bandit,cartpole,catch,mountain_car}{,_noise,_scale} cartpole_swingup deep_sea{,_stochastic} \
        discounting_chain memory_{len,size} umbrella_{distract,length}; do
        echo "sweep-$experiment --env-id $experiment --stop-when-solved"
    done
    echo "catch"
    echo "ensemble-small --env-id deep_sea/0-5 $ensemble"
    for size in 30 40 50; do
        echo "ensemble-$size --env-id deep_sea/$((size / 2 - 5)) $ensemble"
    done
    echo "lander-1 --env-id LunarLander-v3" # pip install box2d
    for seed in 1 2; do
        for game in Asterix Breakout Freeway Seaquest SpaceInvaders; do
            echo "$game-$seed --seed $seed --env-id MinAtar/$game-v0 --total-timesteps 1e6"
        done
    done
    for seed in 1 2 3; do
        echo "cartpole-$seed --seed $seed --env-id CartPole-v1"
        echo "acrobot-$seed --seed $seed --env-id Acrobot-v1"
        for game in Asterix Seaquest; do
            minatar="--seed $seed --env-id MinAtar/$game-v0 --total-timesteps 1e6"
            echo "$game-norm-$seed $minatar --spectral-norm -2"
            [ $seed -lt 3 ] || echo "$game-$seed $minatar"
        done
    done
}

runs | python -m solorl_tools.sweep c51_bsuite.py --then "python benchmarks/collect.py c51_bsuite {} --out {}" \
    --then "test ! -d {}/sweep-catch || python benchmarks/bsuite_report.py {}/sweep-*/ --plot {}/bsuite_radar.png" "$@"
