"""One `fit` and `top_k` with the defaults, in a process of its own: `python -m ... <model> <texts>`."""

import json
import resource
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fgrad
from benchmarks.language.facts import adapted, functional
from benchmarks.recording.tasks import help_text

QUERIES = 4


def _whole() -> tuple:
    name = "distilbert/distilgpt2"
    return AutoModelForCausalLM.from_pretrained(name, use_cache=False), AutoTokenizer.from_pretrained(name)


# To what makes the model and its tokenizer, the length of a text, and the smaller number of texts.
MODELS = {
    "distilgpt2, all parameters": (_whole, 64, 6),
    "SmolLM2-135M, LoRA": (
        lambda: adapted("HuggingFaceTB/SmolLM2-135M-Instruct", ["q_proj", "v_proj"]),
        256,
        4,
    ),
}


def main(name: str, size: int) -> None:
    make, length, _ = MODELS[name]
    model, tokenizer = make()
    ids = torch.tensor(tokenizer(help_text(), verbose=False)["input_ids"]).unfold(0, length, length)
    data, queries = ({"input_ids": part, "labels": part} for part in (ids[:size], ids[-QUERIES:]))
    start = time.process_time()
    fitted = fgrad.influence.fit(*functional(model), data)
    middle = time.process_time()
    assert fitted.top_k(queries, 3).values.isfinite().all()
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps([fitted.method, peak, middle - start, time.process_time() - middle]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
