"""Serve the digits model over HTTP.

POST /predict  {"pixels": [64 numbers from 0 to 16]}  ->  {"digit": 3, "confidence": 0.99}
GET  /score    the test set's predictions, streamed as one JSON line per batch
GET  /health
"""

import argparse
import gc
import json
import multiprocessing
from contextlib import asynccontextmanager
from typing import Annotated

import anyio
import numpy as np
import torch
import uvicorn
from digits import load_digits, trained_cnn
from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect
from torch.utils.data import ConcatDataset, DataLoader

import aprefetch

MAX_BODY = 4096  # bytes; a longer request gets 413
MAX_SCORERS = 2  # each has a worker process


class Digit(BaseModel):
    pixels: list[Annotated[float, Field(ge=0, le=16)]] = Field(min_length=64, max_length=64)


async def read_digit(request):
    body = b""
    try:
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BODY:
                raise HTTPException(413, f"the body may be {MAX_BODY} bytes at most")
        pixels = Digit.model_validate_json(body).pixels
    except ValidationError as error:
        problems = error.errors(include_url=False, include_input=False, include_context=False)
        raise HTTPException(422, problems) from None
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return np.array(pixels, dtype=np.float32).reshape(1, 8, 8) / 16


class ScoreResponse(StreamingResponse):
    """Closes its stream however the response ends, which a generator's `finally` cannot promise."""

    def __init__(self, batches, scorers):
        super().__init__(self.lines(batches), media_type="application/x-ndjson")
        self.batches, self.scorers = batches, scorers

    async def __call__(self, *arguments):
        try:
            async with self.batches:
                await super().__call__(*arguments)
        finally:
            self.scorers.release()

    @staticmethod
    async def lines(batches):
        async for batch in batches:
            digits, labels = await aprefetch.to_host(batch)
            yield json.dumps({"digits": digits.tolist(), "labels": labels.tolist()}) + "\n"


def make_app(max_size, max_pending):
    train_set, test_set = load_digits()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = trained_cnn(train_set).to(device)

    def classify(images):
        confidence, digit = model(images).softmax(dim=1).max(dim=1)
        return {"digit": digit.tolist(), "confidence": confidence.tolist()}

    batcher = aprefetch.Batcher(classify, device, max_size=max_size, max_pending=max_pending)
    scorers = anyio.Semaphore(MAX_SCORERS)
    # A forked worker would hold the server's sockets open.
    workers = multiprocessing.get_context("forkserver")
    workers.set_forkserver_preload(["aprefetch", "fastapi"])

    @asynccontextmanager
    async def lifespan(_):
        async with batcher:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/predict")
    async def predict(request: Request):
        try:
            return JSONResponse(await batcher.submit(await read_digit(request)))
        except aprefetch.Overloaded as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None

    @app.get("/score")
    async def score(repeat: Annotated[int, Query(ge=1, le=10_000)] = 1):
        loader = DataLoader(
            ConcatDataset([test_set] * repeat),
            batch_size=64,
            num_workers=1,
            multiprocessing_context=workers,
        )
        # As a transform the model runs off the loop, which stays free for other requests.
        batches = aprefetch.stream(
            loader, device, transform=lambda b: (model(b[0]).argmax(1), b[1])
        )
        try:
            scorers.acquire_nowait()
        except anyio.WouldBlock:
            raise HTTPException(503, "too many datasets are being scored") from None
        return ScoreResponse(batches, scorers)

    @app.get("/health")
    async def health():
        return {"scoring": MAX_SCORERS - scorers.value}

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-size", type=int, default=32, help="1 turns batching off")
    parser.add_argument("--max-pending", type=int, default=256)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # the model is tiny, and the loop needs a core
    app = make_app(arguments.max_size, arguments.max_pending)
    gc.freeze()  # a full collection over torch's objects would stall the loop for 100s of ms
    # uvicorn takes uvloop where it is installed.
    uvicorn.run(app, host=arguments.host, port=arguments.port, access_log=False)
