"""Stream a language model's tokens to many clients at once, generated in batches.

curl -N '127.0.0.1:8000/generate?prompt=Once+upon+a+time&tokens=40'
"""

import argparse
import json
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Annotated

import torch
import uvicorn
from fastapi import FastAPI, HTTPException, Query
from fastapi.responses import StreamingResponse
from transformers import AutoModelForCausalLM, AutoTokenizer

import aprefetch

MAX_PROMPT = MAX_TOKENS = 256  # tokens


def make_app(name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(model.config.eos_token_id)

    def generate(prompts):
        """Yield each row's next token. The Batcher closes this once every reader has left."""
        tokens, mask, cache = prompts["input_ids"], prompts["attention_mask"], None
        for _ in range(MAX_TOKENS):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = model(
                tokens, attention_mask=mask, position_ids=positions, past_key_values=cache
            )
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            mask = torch.cat([mask, torch.ones_like(tokens)], dim=1)
            yield tokens[:, 0].tolist()

    pad = partial(tokenizer.pad, return_tensors="pt")
    batcher = aprefetch.Batcher(generate, device, max_wait=0.02, max_pending=256, collate=pad)

    @asynccontextmanager
    async def lifespan(_):
        async with batcher:
            yield

    async def lines(reader, count):
        async with aclosing(reader):
            async for token in reader:
                yield json.dumps({"token": token, "text": tokenizer.decode(token)}) + "\n"
                if not (count := count - 1) or token == model.config.eos_token_id:
                    break

    app = FastAPI(lifespan=lifespan)

    @app.get("/generate")
    async def respond(prompt: str, tokens: Annotated[int, Query(ge=1, le=MAX_TOKENS)] = 40):
        if not 0 < len(ids := tokenizer(prompt).input_ids) <= MAX_PROMPT:
            raise HTTPException(422, f"the prompt must have 1 to {MAX_PROMPT} tokens")
        try:
            reader = batcher.iterate({"input_ids": ids})
        except aprefetch.Overloaded as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from None
        return StreamingResponse(lines(reader, tokens), media_type="application/x-ndjson")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    arguments = parser.parse_args()
    app = make_app(arguments.model)
    uvicorn.run(app, host=arguments.host, port=arguments.port, access_log=False)
