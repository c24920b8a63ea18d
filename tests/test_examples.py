"""The examples, run as their users run them."""

import ast
import collections
import concurrent.futures
import contextlib
import importlib
import json
import re
import shutil
import signal
import socket

import httpx
import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from .helpers import PATIENCE, ROOT, run_python, start_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # OpenMP crawls on a busy machine


def example(name, *arguments):
    return run_python(f"examples/{name}.py", *arguments, timeout=300, env=ONE_THREAD)


def number_after(label, output):
    return float(re.findall(rf"{label}:? (\d[\d.e+-]*)", output)[-1])


@pytest.fixture
def import_example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_train_reaches_95_percent_and_ends_with_the_stats():
    output = example("train")
    assert number_after(r"accuracy on \S+", output) >= 95
    assert output.splitlines()[-1].startswith("bottleneck: ")


def test_train_learns_a_users_folder_of_images(tmp_path):
    for name, colour in {"dark ones": 30, "light": 220}.items():
        (folder := tmp_path / name).mkdir()
        (folder / "._0.jpg").write_text("a file of the operating system's")
        (folder / "notes.txt").write_text("not an image")
        for number, (mode, suffix) in enumerate([("RGB", "JPG"), ("L", "png"), ("P", "gif")] * 8):
            noise = np.random.default_rng(number).integers(
                30, size=(30, 20 + number), dtype=np.uint8
            )
            (exif := Image.Exif())[0x0112] = number % 8 + 1  # the orientation
            Image.fromarray(noise + colour).convert(mode).save(
                folder / f"{number}.{suffix}", exif=exif
            )
    fused, plain = tmp_path / "fused.pt", tmp_path / "plain.pt"
    output = example("train", "--images", tmp_path, "--epochs", 8, "--save", fused)
    assert number_after(r"accuracy on \S+", output) == 100
    example("train", "--images", tmp_path, "--epochs", 8, "--save", plain, "--plain")
    exactly = {} if torch.cuda.is_available() else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(torch.load(fused), torch.load(plain), **exactly)


def test_an_image_folder_scales_16_bits_and_names_what_is_wrong(tmp_path, import_example):
    module = import_example("image_folder")
    with pytest.raises(module.BadImages, match="at least two subfolders"):
        module.ImageFolder(tmp_path)
    for name in "ab":
        (tmp_path / name).mkdir()
    Image.fromarray(np.full((4, 4), 0x8000, np.uint16)).save(tmp_path / "a/deep.png")
    (tmp_path / "b/broken.png").write_text("not an image")
    dataset = module.ImageFolder(tmp_path)
    assert (dataset[0][0] == 128).all()
    with pytest.raises(module.BadImages, match=r"cannot read .*broken\.png"):
        dataset[1]


def test_classic():
    output = example("classic")
    assert output.count("images (32, 3, 32, 32) torch.float16") == 2
    assert output.count("features (32, 4, 6) torch.float32, names on cpu") == 2


def test_side_by_side():
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", example("side_by_side"))]
    assert len(set(losses)) >= 3
    assert min(losses) < 0.5


def test_bulk_inference():
    output = example("bulk_inference")
    assert "scored 359 of 359" in output
    assert number_after("accuracy", output) > 90


def test_data_parallel_matches_single_device_training():
    tolerance = 1e-2 if torch.cuda.is_available() else 1e-5  # convolutions use TF32 there
    assert number_after("training", example("data_parallel")) < tolerance


def test_tune_prints_its_table_and_writes_the_plot(tmp_path):
    plot, trace = tmp_path / "plot.png", tmp_path / "trace.json"
    assert "* best: num_workers=" in example(
        "tune", "--budget", 3, "--plot", plot, "--trace", trace
    )
    assert plot.stat().st_size
    assert json.loads(trace.read_text())["traceEvents"]
    example("draw_trace", trace, tmp_path / "timeline.png")
    assert (tmp_path / "timeline.png").stat().st_size


def torchrun(name, ranks, *arguments):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", ranks]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    command = ["-m", "torch.distributed.run", *place, f"examples/{name}.py", *arguments]
    return run_python(*command, env=loopback, timeout=200)


@pytest.mark.timeout(500)
def test_ddp_matches_the_plain_loop_also_when_killed_and_resumed(tmp_path):
    def ddp(folder, *arguments, ranks=2):
        return torchrun("ddp", ranks, "--folder", tmp_path / folder, *arguments)

    ddp("plain", "--plain", "--epochs", 2)
    with pytest.raises(AssertionError, match="SIGKILL"):
        ddp("resumed", "--crash-at", 8)
    shutil.copytree(tmp_path / "resumed", tmp_path / "three")
    assert "resumes after step 5" in ddp("resumed", "--epochs", 2)
    plain, resumed = (torch.load(tmp_path / name / "weights.pt") for name in ("plain", "resumed"))
    torch.testing.assert_close(resumed, plain, rtol=0, atol=0)
    seen = ast.literal_eval(re.search(r"seen: (.*)", ddp("three", "--epochs", 1, ranks=3))[1])
    assert seen.keys() <= {1, 2} and seen.get(2, 0) == -(sum(seen.values()) - 5 * 128) % 3


def test_training_from_an_http_store():
    assert number_after("accuracy", example("http_store")) > 90


@pytest.fixture
def tiny_language_model(tmp_path):
    import tokenizers
    import transformers

    characters = tokenizers.ByteLevelBPETokenizer()
    characters.train_from_iterator([], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=characters._tokenizer, eos_token="!"
    )
    sizes = {"vocab_size": 256, "n_embd": 16, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=1.0)
    torch.manual_seed(0)
    for part in (tokenizer, transformers.GPT2LMHeadModel(config)):
        part.save_pretrained(tmp_path / "tiny")
    return tmp_path / "tiny"


def test_finetuning_survives_a_kill(tmp_path, tiny_language_model):
    def finetune(folder, *arguments):
        sizes = ["--steps", 12, "--block", 64, "--save-every", 5, "--model", tiny_language_model]
        return example("finetune", text, "--folder", tmp_path / folder, *sizes, *arguments)

    (text := tmp_path / "text.txt").write_text(" ".join(map(str, range(220))))
    finetune("whole")
    with pytest.raises(AssertionError, match="step 7"):
        finetune("killed", "--crash-at", 7)
    assert finetune("killed").startswith("resuming at step 5\nstep 5")
    whole, killed = (tmp_path / name / "model/model.safetensors" for name in ("whole", "killed"))
    assert killed.read_bytes() == whole.read_bytes()


@pytest.mark.timeout(600)
def test_pretraining_resumes_with_other_workers_after_a_kill(tmp_path, tiny_language_model):
    def pretrain(folder, *arguments):
        sizes = [
            "--block",
            32,
            "--batch-size",
            2,
            "--save-every",
            5,
            "--model",
            tiny_language_model,
        ]
        return torchrun("pretrain", 2, tmp_path, "--folder", tmp_path / folder, *sizes, *arguments)

    for shard in range(5):
        lines = [json.dumps({"text": f"{shard} and {n}, é"}) for n in range(20 + 9 * shard)]
        (tmp_path / f"{shard}.jsonl").write_text("\r\n".join(lines) + "\r\n\r\n", "utf-8-sig")
    assert "step 9:" in pretrain("whole")
    with pytest.raises(AssertionError, match="SIGKILL"):
        pretrain("killed", "--crash-at", 7)
    assert "resumes after step 5" in pretrain("killed", "--workers", 1)
    whole, killed = (tmp_path / name / "model/model.safetensors" for name in ("whole", "killed"))
    assert killed.read_bytes() == whole.read_bytes()


def test_actor_learner_learns():
    output = example("actor_learner")
    assert number_after("mean return", output) > 195
    assert "policy lag" in output


def test_the_learner_goes_on_when_an_actor_process_is_killed():
    with start_python("-u", "examples/actor_processes.py", env=ONE_THREAD) as learner:
        try:
            actor = psutil.Process(int(learner.stdout.readline().split()[1]))
            assert any(line.startswith("update 10") for line in learner.stdout)
            actor.kill()
            output = learner.stdout.read()
            assert learner.wait() == 0, output + learner.stderr.read()
        finally:
            learner.kill()
    assert "was lost" in output and number_after("mean return", output) > 195


async def test_a_mean_return_just_past_the_goal_is_shown_as_past_it(import_example, capsys):
    module = import_example("actor_learner")
    returns = collections.deque([195] * 99 + [196], maxlen=100)

    async def one_stale_batch():
        yield {"version": torch.tensor([[-module.MAX_LAG - 1]])}

    async with contextlib.aclosing(one_stale_batch()) as batches:
        assert await module.learn(module.Agent("cpu"), batches, returns, max_updates=1)
    assert number_after("mean return", capsys.readouterr().out) == 195.01


def test_an_actors_crash_ends_the_run_with_that_error(import_example, run):
    module, error = import_example("actor_learner"), KeyError()

    class Crashes(module.gymnasium.Wrapper):
        def step(self, action):
            raise error

    environments = [module.gymnasium.make("CartPole-v1") for _ in range(module.ACTORS)]
    environments[3] = Crashes(environments[3])
    with pytest.raises(KeyError) as caught:
        run(module.main(make_environment=environments.pop))
    assert caught.value is error


@contextlib.contextmanager
def serving(name, *arguments):
    with start_python(f"examples/{name}.py", "--port", 0, *arguments, env=ONE_THREAD) as server:
        try:
            found = (re.search(r"running on (\S+)", line) for line in server.stderr)
            url = next(match for match in found if match)[1]
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=100, trust_env=False) as client:
                yield server, client
        finally:
            server.kill()


def request_bytes(body):
    return (
        f"POST /predict HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )


def test_the_server(import_example):
    image, label = import_example("digits").load_digits()[0][0]
    digit = {"pixels": (image.flatten() * 16).tolist()}
    with (
        serving("serve", "--max-pending", 1) as (server, client),
        contextlib.ExitStack() as sockets,
    ):

        def connect():
            address = ("127.0.0.1", client.base_url.port)
            return sockets.enter_context(socket.create_connection(address, PATIENCE))

        assert client.post("/predict", json=digit).json()["digit"] == label
        for body in (b"", b"{", b"\xff", b'{"pixels": [1]}', b'{"pixels": [%b1]}' % (b"NaN," * 63)):
            assert client.post("/predict", content=body).status_code == 422
        assert client.post("/predict", content=b" " * 5000).status_code == 413

        connections, statuses = [connect() for _ in range(30)], set()
        for _ in range(50):
            for connection in connections:
                connection.sendall(request_bytes(json.dumps(digit)))
            for connection in connections:
                answer = b""
                while not answer.endswith(b"}"):
                    answer += connection.recv(4096)
                statuses.add(answer.split()[1])
            if len(statuses) > 1:
                break
        assert statuses == {b"200", b"503"}

        lines = [json.loads(line) for line in client.get("/score").text.splitlines()]
        assert sum(len(line["digits"]) for line in lines) == 359

        helpers = psutil.Process(server.pid).children()  # the fork server and a resource tracker
        with client.stream("GET", "/score?repeat=10000") as response:
            next(lines := response.iter_lines())
            assert client.get("/health").json() == {"scoring": 1}
            workers = [worker for helper in helpers for worker in helper.children()]
        assert len(workers) == 1
        assert psutil.wait_procs(workers, PATIENCE)[1] == []

        half_sent, request = connect(), request_bytes(json.dumps(digit))
        half_sent.sendall(request[:-5])
        client.get("/health")
        server.send_signal(signal.SIGTERM)
        assert any("Waiting for connections to close" in line for line in server.stderr)
        half_sent.sendall(request[-5:])
        assert half_sent.recv(4096).startswith(b"HTTP/1.1 200")
        assert "Traceback" not in server.communicate(timeout=PATIENCE)[1]


def test_many_clients_get_their_own_tokens_while_others_leave(tiny_language_model):
    def generate(number):
        query = {"prompt": f"{number} " * (number + 1), "tokens": 5 + number}
        with client.stream("GET", "/generate", params=query) as response:
            lines = response.iter_lines()
            return next(lines) if number % 5 == 4 else list(lines)

    with serving("generate", "--model", tiny_language_model) as (_, client):
        alone = list(map(generate, range(20)))
        with concurrent.futures.ThreadPoolExecutor(20) as clients:
            assert list(clients.map(generate, range(20))) == alone
        assert client.get("/generate?prompt=").status_code == 422
    assert len(alone[3]) == 8 and len({each[0] for each in alone}) > 3
