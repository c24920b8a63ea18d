"""Learn CartPole with the actors in processes of their own. Losing one only slows the run."""

import argparse
import asyncio
import contextlib
import multiprocessing
import sys
from collections import deque
from types import SimpleNamespace

import anyio
import gymnasium
import torch
from actor_learner import GOAL, ROLLOUTS_PER_BATCH, Agent, act, learn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import aprefetch

ENVIRONMENTS = 8  # in each process, which batches their actions


class SharedAgent(Agent):
    """Publishes its version and weights in shared memory.

    There is no lock, which a killed actor could strand. Weights read in mid-update do no harm,
    since a rollout records the probabilities that its actor really used.
    """

    board = None

    def publish(self):
        self.version += 1
        weights = parameters_to_vector(self.policy.parameters()).detach().cpu()
        news = torch.cat([torch.tensor([self.version]), weights])
        self.board = news.share_memory_() if self.board is None else self.board.copy_(news)


def run_actors(number, board, rollouts, returns):
    agent = Agent("cpu")

    def policy(observations):
        if board[0] != agent.published[1]:
            news = board.clone()
            vector_to_parameters(news[1:], agent.policy.parameters())
            agent.published = agent.policy, int(news[0])
        return agent.act(observations)

    async def main():
        log = SimpleNamespace(append=returns.put_sync)
        seeds = range(number * ENVIRONMENTS, (number + 1) * ENVIRONMENTS)
        async with aprefetch.Batcher(policy, "cpu", max_size=len(seeds), max_wait=0.002) as batcher:
            actors = (act(gymnasium.make("CartPole-v1"), s, batcher, rollouts, log) for s in seeds)
            await asyncio.gather(*actors)

    torch.set_num_threads(1)
    agent.published = agent.policy, -1
    with contextlib.suppress(anyio.ClosedResourceError):  # the learner has finished
        aprefetch.run(main())


async def main(arguments):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    agent, episode_returns = SharedAgent(device), deque(maxlen=100)
    rollouts = aprefetch.Channel(2 * ROLLOUTS_PER_BATCH, overflow="drop_oldest")
    returns = aprefetch.Channel(100, overflow="drop_oldest")
    shared = agent.board, rollouts.sender(), returns.sender()
    process = multiprocessing.get_context("spawn").Process
    actors = [process(target=run_actors, args=(n, *shared)) for n in range(arguments.processes)]

    async def watch(actor):
        actor.start()
        print(f"actor {actor.pid} started", flush=True)
        await anyio.wait_readable(actor.sentinel)
        actor.join()
        if actor.exitcode:
            print(f"actor {actor.pid} was lost, with exit code {actor.exitcode}", flush=True)

    async def watch_all():
        await asyncio.gather(*map(watch, actors))
        rollouts.close(RuntimeError("no actor is left"))  # or the learner would wait for ever

    async def gather_returns():
        async for episode_return in returns:
            episode_returns.append(episode_return)

    helpers = asyncio.gather(watch_all(), gather_returns())
    source = rollouts.batches(ROLLOUTS_PER_BATCH)
    try:
        async with aprefetch.stream(source, device, depth=1, keep_on_host=["version"]) as batches:
            return await learn(agent, batches, episode_returns, arguments.max_updates)
    finally:
        rollouts.close()
        returns.close()
        await helpers


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--max-updates", type=int, default=1000)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the networks are tiny
    if not aprefetch.run(main(parser.parse_args())):
        sys.exit("not solved")
    print(f"solved: the last 100 episodes average above {GOAL}")
