"""Learn CartPole with PPO: async actors, one `Batcher` for their actions, one `Channel` back."""

import argparse
import asyncio
import copy
import statistics
import sys
from collections import deque

import gymnasium
import numpy as np
import torch
from torch import nn

import aprefetch

ACTORS, ROLLOUT_STEPS, ROLLOUTS_PER_BATCH = 16, 32, 16
MAX_LAG = 3  # policy versions; an older rollout is not learned from
GOAL = 195


def mlp(outputs):
    return nn.Sequential(
        nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs)
    )


class Agent:
    def __init__(self, device):
        self.policy, self.value = mlp(2).to(device), mlp(1).to(device)
        parameters = [*self.policy.parameters(), *self.value.parameters()]
        self.optimizer = torch.optim.Adam(parameters, lr=1e-3)
        self.version = -1
        self.publish()

    def publish(self):
        """`act` runs on another thread, so it gets a copy that no update touches."""
        self.version += 1
        self.published = copy.deepcopy(self.policy), self.version

    def act(self, observations):
        policy, version = self.published
        log_probs = policy(observations).log_softmax(dim=-1)
        actions = log_probs.exp().multinomial(1)
        return actions[:, 0].tolist(), log_probs.gather(1, actions)[:, 0].tolist(), version

    @torch.no_grad()
    def estimate(self, batch, discount=0.98, decay=0.8):
        """Return generalised advantages, and the returns for the value network to fit."""
        values = self.value(batch["observation"])[..., 0]
        ahead = self.value(batch["next_observation"])[..., 0] * (1 - batch["terminated"])
        advantages = batch["reward"] / 10 + discount * ahead - values
        for step in reversed(range(ROLLOUT_STEPS - 1)):
            goes_on = 1 - batch["ended"][:, step]
            advantages[:, step] += discount * decay * goes_on * advantages[:, step + 1]
        return (advantages - advantages.mean()) / (advantages.std() + 1e-8), advantages + values

    def update(self, batch):
        advantages, returns = self.estimate(batch)
        for _ in range(10):
            log_probs = self.policy(batch["observation"]).log_softmax(dim=-1)
            chosen = log_probs.gather(-1, batch["action"].long().unsqueeze(-1))[..., 0]
            ratio = (chosen - batch["log_prob"]).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            error = nn.functional.mse_loss(self.value(batch["observation"])[..., 0], returns)
            self.optimizer.zero_grad()
            (error - gain).backward()
            self.optimizer.step()
        self.publish()


async def act(environment, seed, batcher, rollouts, episode_returns):
    observation, _ = environment.reset(seed=seed)
    episode_return = 0.0
    # One set of arrays serves every rollout, because put() takes a snapshot.
    scalars = ("action", "log_prob", "version", "reward", "terminated", "ended")
    rollout = {name: np.zeros(ROLLOUT_STEPS, np.float32) for name in scalars}
    for name in ("observation", "next_observation"):
        rollout[name] = np.zeros((ROLLOUT_STEPS, 4), np.float32)
    while True:
        for step in range(ROLLOUT_STEPS):
            action, log_prob, version = await batcher.submit(observation)
            rollout["observation"][step] = observation
            observation, reward, terminated, truncated, _ = environment.step(action)
            rollout["next_observation"][step] = observation
            ended = terminated or truncated
            row = (action, log_prob, version, reward, terminated, ended)
            for name, value in zip(scalars, row, strict=True):
                rollout[name][step] = value
            episode_return += reward
            if ended:
                episode_returns.append(episode_return)
                (observation, _), episode_return = environment.reset(), 0.0
        await rollouts.put(rollout)


async def learn(agent, batches, episode_returns, max_updates):
    lags, stale = [], 0
    async for batch in batches:
        # Checked on delivery: a rollout goes on ageing while it is queued.
        lag = agent.version - batch.pop("version")[:, 0]
        fresh = lag <= MAX_LAG
        lags += lag.tolist()
        stale += int((~fresh).sum())
        if fresh.any():
            agent.update({name: part[fresh.to(part.device)] for name, part in batch.items()})
        mean_return = statistics.fmean(episode_returns or [0])
        solved = mean_return > GOAL and len(episode_returns) == episode_returns.maxlen
        if agent.version % 10 == 0 or solved:
            print(
                f"update {agent.version}: mean return {mean_return:.2f}, policy lag "
                f"{statistics.fmean(lags):.2f} (max {max(lags):.0f}), {stale} stale rollouts"
            )
        if solved or agent.version >= max_updates:
            return solved
    return False


async def main(max_updates=1000, make_environment=lambda: gymnasium.make("CartPole-v1")):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    agent, episode_returns = Agent(device), deque(maxlen=100)
    rollouts = aprefetch.Channel(2 * ROLLOUTS_PER_BATCH, overflow="drop_oldest")
    batches = aprefetch.stream(
        rollouts.batches(ROLLOUTS_PER_BATCH), device, depth=1, keep_on_host=["version"]
    )

    async def run_actor(seed):
        try:
            with make_environment() as environment:
                await act(environment, seed, batcher, rollouts, episode_returns)
        except Exception as error:
            rollouts.close(error)  # the learner raises it, and does not wait for ever

    async with aprefetch.Batcher(agent.act, device, max_size=ACTORS, max_wait=0.002) as batcher:
        actors = [asyncio.create_task(run_actor(seed)) for seed in range(ACTORS)]
        try:
            async with batches:
                return await learn(agent, batches, episode_returns, max_updates)
        finally:
            for actor in actors:
                actor.cancel()
            await asyncio.wait(actors)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--max-updates", type=int, default=1000)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the networks are tiny
    if not aprefetch.run(main(parser.parse_args().max_updates)):
        sys.exit("not solved")
    print(f"solved: the last 100 episodes average above {GOAL}")
