"""A MuJoCo Playground task, simulated and learned entirely in JAX. Needs the `playground` extra; a GPU helps.

python examples/playground.py [STEPS] [COPIES]
"""

import sys

import tether

steps, num_envs = [*sys.argv[1:], *["5M", "1024"][len(sys.argv) - 1 :]]
run = tether.train(
    tether.Playground("CartpoleBalance"),
    tether.PPO(rollout=32, minibatch=1024, epochs=4),
    steps=steps,
    envs=num_envs,
)
print(run.evaluation)
