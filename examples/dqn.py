"""Double DQN with prioritised replay on CartPole: covey run -n 2 -- python dqn.py

Each worker plays its own episodes into its own replay memory. Only the gradients are shared.
"""

import copy
import sys
from typing import Any

import covey.torch
import gymnasium
import numpy as np
from numpy.typing import NDArray

import torch
from torch import nn

GOAL, STEPS, WARM_UP, BATCH, DISCOUNT = 195, 40_000, 500, 64, 0.99
group = covey.init()
random = np.random.default_rng(group.rank)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 2))
model, optimizer = covey.torch.distribute(model, torch.optim.Adam(model.parameters(), 1e-3), clip_norm=10)
target = copy.deepcopy(model).requires_grad_(False)

memory = np.zeros((STEPS, 10), np.float32)  # A row is a state, its action, the next state, and whether the pole fell.
priorities = np.zeros(STEPS)


@torch.no_grad()
def best_action(state: NDArray[Any]) -> int:
    return int(model(torch.from_numpy(state)).argmax())


def learn(stored: int) -> None:
    chances = priorities[:stored] / priorities[:stored].sum()
    chosen = random.choice(stored, BATCH, p=chances)
    states, actions, following, fell = torch.from_numpy(memory[chosen]).split([4, 1, 4, 1], 1)
    with torch.no_grad():
        goals = 1 + DISCOUNT * (1 - fell) * target(following).gather(1, model(following).argmax(1, keepdim=True))
    values = model(states).gather(1, actions.long())
    # Frequent samples count for less, which undoes part of the priorities' bias.
    weights = torch.from_numpy((chances[chosen] / chances[chosen].min()) ** -0.5).float()
    (weights * nn.functional.huber_loss(values, goals, reduction="none")[:, 0]).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    priorities[chosen] = ((values - goals).detach().abs()[:, 0].numpy() + 0.01) ** 0.6


def mean_return(episodes: int) -> float:
    returns, game = covey.Mean(), gymnasium.make("CartPole-v1")
    for _ in range(group.rank, episodes, group.size):
        (state, _), length, over = game.reset(seed=int(random.integers(2**31))), 0, False
        while not over:
            state, _, fell, timed_out, _ = game.step(best_action(state))
            length, over = length + 1, fell or timed_out
        returns.add(length)
    return returns.compute()


game = gymnasium.make("CartPole-v1")
state = game.reset(seed=group.rank)[0]
for step in range(1, STEPS):
    action = int(random.integers(2)) if random.random() < max(0.05, 1 - step / 4000) else best_action(state)
    following, _reward, fell, timed_out, _ = game.step(action)
    memory[step - 1], priorities[step - 1] = [*state, action, *following, fell], max(1, priorities[:step].max())
    state = game.reset()[0] if fell or timed_out else following
    if step >= WARM_UP:
        learn(step)
    if step % 100 == 0:
        target.load_state_dict(model.state_dict())
    if step % 500 == 0 and mean_return(10) >= GOAL and (result := mean_return(100)) >= GOAL:
        if group.rank == 0:
            print(f"after {step} steps, the mean return of 100 episodes is {result:.1f}")
        break
else:
    sys.exit(f"the mean return stayed under {GOAL}")
