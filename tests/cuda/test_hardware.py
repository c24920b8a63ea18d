"""What only a real GPU can show: arithmetic, graphs, compiled code and the other allocators."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import standin
from aprefetch import Normalize, run, stream, to_host

from ..helpers import PATIENCE, Gated, run_python, script
from .gpu import DEVICE, Sink, numbered, slow_copies, work_on

pytestmark = pytest.mark.skipif(standin.ACTIVE, reason="needs a real GPU")
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def in_a_new_process(check, *arguments, timeout=100, **environment):
    """For settings that are read once, and for the compiler's own processes and warnings."""
    source = f"""
        import torch
        from tests.cuda.test_hardware import DEVICE, {check.__name__}
        torch.cuda.set_device(DEVICE)
        {check.__name__}(DEVICE, *{arguments!r})
    """
    run_python(*script(source), env=environment, timeout=timeout)


class Model(nn.Module):
    """Its matrix products read the small tensors where they lie, with no cast to realign them."""

    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 8, 3, stride=4), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten()]
        self.images = nn.Sequential(*layers, nn.Linear(8 * 16 * 16, 10))
        self.single = nn.Linear(64, 64)
        self.bfloat = nn.Linear(64, 64, dtype=torch.bfloat16)
        self.head = nn.Linear(64, 10)

    def forward(self, batch):
        fields = self.single(batch["single"]) + self.bfloat(batch["bfloat"]).float()
        scores = self.images(batch["image"]) + self.head(fields.relu())
        return nn.functional.cross_entropy(scores, batch["label"])


def loader(**settings):
    random = torch.Generator().manual_seed(0)
    samples = [
        {
            "image": torch.randint(256, (3, 64, 64), dtype=torch.uint8, generator=random),
            # 240 and 80 bytes a batch, which misalign the next field as far as packing allows.
            "before single": torch.zeros(3),
            "before bfloat": torch.zeros(2, dtype=torch.bfloat16),
            "single": torch.randn(64, generator=random),
            "bfloat": torch.randn(64, generator=random).bfloat16(),
            "label": number % 10,
        }
        for number in range(20 * 20)
    ]
    return DataLoader(samples, 20, **settings)


def plain_loop(source, device, transform):
    for batch in source:
        with torch.no_grad():
            moved = transform({key: tensor.to(device) for key, tensor in batch.items()})
        yield moved


def train(batches, device, wrap=lambda model: model):
    """Return every loss, and the last weights. Nothing synchronises until the end."""
    torch.manual_seed(0)
    model = Model().to(device)
    forward, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = forward(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu(), [weight.detach().cpu() for weight in model.parameters()]


def check_losses(device):
    torch.use_deterministic_algorithms(True)
    normalize = Normalize(MEAN, STD, key="image")
    expected = train(plain_loop(loader(), device, normalize), device)
    again = train(plain_loop(loader(), device, normalize), device)
    torch.testing.assert_close(again, expected, rtol=0, atol=0, msg="the plain loop itself varies")
    for pin_memory in (False, True):
        batches = stream(loader(num_workers=2, pin_memory=pin_memory), device, transform=normalize)
        torch.testing.assert_close(train(batches, device), expected, rtol=0, atol=0)


def test_a_models_losses_equal_the_plain_loops_bit_for_bit():
    in_a_new_process(check_losses, CUBLAS_WORKSPACE_CONFIG=":4096:8")


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("given", [torch.uint8, torch.float32, torch.float16], ids=str)
def test_normalize_gives_the_values_that_the_cpu_does(given, dtype, channels_last):
    random = torch.Generator().manual_seed(0)
    # Some are small enough to be packed, and some are not.
    shapes = [(2, 3, 5, 7), (8, 3, 128, 96)] * 3
    pixels = [torch.randint(256, shape, generator=random) for shape in shapes]
    source = [(p if given is torch.uint8 else p / 255).to(given) for p in pixels]
    mean, std = torch.tensor([MEAN, STD], dtype=torch.float64).view(2, 3, 1, 1)
    normalize = Normalize(MEAN, STD, dtype=dtype, channels_last=channels_last)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    results = list(stream(source, DEVICE, transform=normalize))
    for images, result in zip(source, results, strict=True):
        assert result.device == DEVICE
        assert result.is_contiguous(memory_format=layout)
        scaled = images.double() / (255 if given is torch.uint8 else 1)
        torch.testing.assert_close(result.cpu(), ((scaled - mean) / std).to(dtype))


def test_a_graph_is_captured_while_a_stream_copies_and_then_replayed_on_its_batches():
    count, size = 12, 2**18
    gate, moved = Gated(count), threading.Semaphore(0)

    def transform(batch):
        result = batch + 1
        moved.release()
        return result

    source = (torch.full((size,), float(number)) for number in gate)
    batches = iter(stream(source, DEVICE, transform=transform))
    gate.open()
    static = next(batches).clone()
    assert moved.acquire(timeout=PATIENCE)
    sink = Sink(count, size)
    sink.add(static * 2)  # also loads the kernel before the capture

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        doubled = static * 2
        # Our threads pin, allocate, copy and launch in mid-capture.
        gate.open(2)
        for _ in range(2):
            assert moved.acquire(timeout=PATIENCE)

    gate.open(count - 3)
    for batch in batches:
        static.copy_(batch)
        graph.replay()
        sink.add(doubled)
    assert sink.numbers() == [2 * (number + 1) for number in range(count)]


def scale_images(batch):
    return batch | {"image": (batch["image"].float() / 255 - 0.5) / 0.25}


def check_compiled(device, part):
    transform = torch.compile(scale_images) if part == "transform" else scale_images
    wrap = torch.compile if part == "step" else lambda model: model
    torch.backends.cudnn.deterministic = True
    # The stream goes first, so that the compiler runs beside its threads, or on one of them.
    batches = stream(loader(num_workers=2), device, transform=transform)
    losses, _ = train(batches, device, wrap)
    expected, _ = train(plain_loop(loader(), device, transform), device, wrap)
    # Compiled kernels may add in any order. A wrong batch moves a loss far more than this.
    torch.testing.assert_close(losses, expected, rtol=2e-3, atol=0)


@pytest.mark.timeout(200)
@pytest.mark.parametrize("part", ["step", "transform"])
def test_compiled_code_gives_the_plain_loops_losses(part):
    in_a_new_process(check_compiled, part, timeout=180, TORCHINDUCTOR_COMPILE_THREADS="1")


def check_reuse(device):
    """The consumer falls behind, so memory reused too early spoils a batch it has yet to read."""
    count, sizes = 40, (2**8, 2**20)
    source = list(zip(*(numbered(count, size) for size in sizes), strict=True))

    async def consume(batches):
        sinks = [Sink(count, size, device) for size in sizes]
        async for batch in batches:
            work_on(batch[0], 0.005)
            for sink, tensor in zip(sinks, batch, strict=True):
                sink.add(tensor)
        assert (await to_host(batch[1]) == count - 1).all()
        assert [sink.numbers() for sink in sinks] == [list(range(count))] * 2

    for transform in (None, lambda batch: [tensor.clone() for tensor in batch]):
        run(consume(stream(source, device, transform=transform)))
    slow_copies()
    run(consume(stream(source, device)))


def check_allocator(device, setting):
    check_reuse(device)
    # A setting that was ignored would leave nothing tested.
    if setting.startswith("backend"):
        assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    else:
        assert any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_batches_are_right_under_the_other_allocators(setting):
    # Versions of PyTorch differ in which name they read first.
    names = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
    in_a_new_process(check_allocator, setting, **dict.fromkeys(names, setting))
