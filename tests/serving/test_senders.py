"""`Channel.sender()`: actors in other processes."""

import asyncio
import multiprocessing
import pickle
import socket
import threading

import anyio
import numpy as np
import psutil
import pytest
import torch

from aprefetch import Channel, Overloaded, stream

from ..helpers import PATIENCE, run_python, script, slots, turns, values, wait_until_clean

FORK = multiprocessing.get_context("fork")


def act(senders, name):
    frames = torch.empty(2**18)
    for number in range(6):
        senders["wait"].put_sync((name, np.array([number]), frames.fill_(number)))
    for number in range(3):
        asyncio.run(senders["drop_oldest"].put(number))
    senders["raise"].put_sync(name)
    with pytest.raises(Overloaded):
        for _ in range(2):
            senders["raise"].put_sync(name)


def check_every_mode(method):
    channels = {mode: Channel(2, overflow=mode) for mode in ("wait", "drop_oldest", "raise")}
    senders = {mode: channel.sender() for mode, channel in channels.items()}
    actor = multiprocessing.get_context(method).Process(target=act, args=(senders, "a"))
    actor.start()
    items = [next(channels["wait"]) for _ in range(4)]
    actor.join()
    for channel in channels.values():
        channel.close()
    items += channels["wait"]
    assert actor.exitcode == 0
    for number, (name, array, frames) in enumerate(items):
        assert (name, type(array), array[0]) == ("a", np.ndarray, number)
        assert (frames == number).all()
    assert (len(items), list(channels["raise"])) == (6, ["a", "a"])
    assert (list(channels["drop_oldest"]), channels["drop_oldest"].dropped) == ([1, 2], 1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_every_overflow_mode_under_every_start_method(method):
    # In a process of its own, because spawning leaves a resource tracker behind.
    run_python(*script(f"from tests.serving.test_senders import *; check_every_mode({method!r})"))


def flood(sender, name):
    torch.set_num_threads(1)  # OpenMP hangs in a forked child, once the parent has used it
    with pytest.raises(anyio.ClosedResourceError):
        for number in range(10**9):
            sender.put_sync((name, torch.full((2**17,), number)))


def test_a_killed_sender_loses_only_its_unfinished_item_and_nothing_is_left():
    descriptors, mapped, channel = psutil.Process().num_fds(), slots(), Channel(2)
    actors = [FORK.Process(target=flood, args=(channel.sender(), name)) for name in range(2)]
    for actor in actors:
        actor.start()
    got = [[], []]
    with stream(channel, "cpu") as batches:
        for name, frames in batches:
            assert (frames == len(got[name])).all()
            got[name].append(frames)
            if len(got[0]) >= 5 and actors[0].is_alive():
                actors[0].kill()
                actors[0].join()
                enough = len(got[1]) + 50
            if not actors[0].is_alive() and len(got[1]) >= enough:
                break
    channel.close()
    actors[1].join(PATIENCE)
    assert actors[1].exitcode == 0
    assert all(values(each[-1] for each in kept) == list(range(len(kept))) for kept in got)
    list(channel)
    for actor in actors:
        actor.close()
    del got, frames
    wait_until_clean()
    assert psutil.Process().num_fds() <= descriptors and slots().keys() <= mapped.keys()


async def test_a_cancelled_put_has_added_nothing_and_closing_a_sender_closes_only_it():
    channel = Channel(1)
    await (sender := channel.sender()).put(0)
    blocked = asyncio.create_task(sender.put(1))
    await turns(20)
    blocked.cancel()
    await asyncio.wait([blocked])
    other = pickle.loads(pickle.dumps(sender))
    sender.close()
    with pytest.raises(anyio.ClosedResourceError, match="sender"):
        sender.put_sync(2)
    assert await anext(channel) == 0
    await other.put(3)
    channel.close()
    with pytest.raises(anyio.ClosedResourceError, match="channel"):
        await other.put(4)
    assert list(channel) == [3]


def test_an_item_that_cannot_be_pickled_fails_alone():
    sender = (channel := Channel(1)).sender()
    with pytest.raises(Exception, match=r"(?i)pickle|local object"):
        sender.put_sync(lambda: 0)
    sender.put_sync(torch.ones(1, requires_grad=True) * 2)
    channel.close()
    assert values(channel) == [2]


@pytest.mark.parametrize(
    "use", [lambda c: c.put_sync(1), next, Channel.sender, lambda c: c.close(OSError())]
)
def test_a_channel_itself_does_not_cross_processes_in_silence(use):
    def put():
        with pytest.raises(RuntimeError, match=r"sender\(\)"):
            use(channel)

    channel = Channel(1)
    (actor := FORK.Process(target=put)).start()
    actor.join()
    assert actor.exitcode == 0
    with pytest.raises(TypeError, match=r"sender\(\)"):
        pickle.dumps(channel)


class Observation(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2).as_subclass(Observation),
        lambda: torch.ones(2).to_sparse(),
        lambda: torch.nn.Parameter(torch.ones(2), requires_grad=False),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_unusual_tensors_are_sent_by_value(make):
    sender, buffer = (channel := Channel(3)).sender(), make()
    for _ in range(3):
        sender.put_sync(buffer.mul_(2))
    channel.close()
    items = list(channel)
    assert [(type(item), int(item.sum())) for item in items] == [
        (type(buffer), n) for n in (4, 8, 16)
    ]


def test_a_default_socket_timeout_does_not_end_a_wait():
    socket.setdefaulttimeout(1e-9)
    try:
        (channel := Channel(9)).sender().put_sync(1)
    finally:
        socket.setdefaulttimeout(None)
    channel.close()
    assert list(channel) == [1]


@pytest.mark.slow
def test_running_out_of_descriptors_only_delays_a_new_sender():
    source = """
        import os, resource, threading, aprefetch
        (old := (channel := aprefetch.Channel(9)).sender()).put_sync(0)
        new = threading.Thread(target=channel.sender().put_sync, args=["new"])
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        hoard = []
        try:
            while True:
                hoard.append(os.dup(1))
        except OSError:
            os.close(hoard.pop())  # for the sender's socket, and none to accept it with
        new.start()
        for number in range(1, 8):
            old.put_sync(number)
        os.closerange(hoard[-5], hoard[-1])
        new.join()
        print(channel.pending)
    """
    assert run_python(*script(source)) == "9\n"


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


async def test_an_item_that_cannot_be_unpickled_fails_its_own_put_only():
    sender = (channel := Channel(9)).sender()
    before = psutil.Process().num_fds()
    puts = map(sender.put, [0, Unloadable(), *range(1, 8)])
    assert [type(x) for x in await asyncio.gather(*puts, return_exceptions=True)][1] is RuntimeError
    assert channel.pending == 8 and psutil.Process().num_fds() <= before + 2
    channel.close()
    assert list(channel) == list(range(8))


@pytest.mark.parametrize("said", [b"", bytes(64)])
def test_a_connection_that_proves_nothing_is_closed(said):
    family, address, _ = (channel := Channel(1)).sender()._contact
    with socket.socket(family) as stranger:
        stranger.connect(address)
        stranger.sendall(said)
        while stranger.recv(1024):
            pass
    channel.close()
    assert not list(channel)


@pytest.mark.parametrize("answer", [b"A", b"aprefetch" + bytes(64)])
def test_a_sender_gives_nothing_to_whoever_takes_a_closed_channels_address(answer):
    sender, heard = (channel := Channel(1)).sender(), []
    channel.close()
    wait_until_clean()

    def listen():
        with impostor.accept()[0] as end:
            end.sendall(answer)
            heard.extend(iter(lambda: end.recv(4096), b""))

    with socket.socket(sender._contact[0]) as impostor:
        impostor.bind(sender._contact[1])
        impostor.listen()
        (thread := threading.Thread(target=listen)).start()
        with pytest.raises(anyio.ClosedResourceError):
            sender.put_sync("private")
        thread.join()
    assert len(b"".join(heard)) == 32
