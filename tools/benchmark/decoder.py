"""The example decoder beside transformers, on seeded random weights of distilgpt2's shape."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import rawcuda
from tools.benchmark.measure import Result, Target, interleaved

PROMPT, NEW_TOKENS, ROUNDS, OUR_STARTS = "The keeper holds the weights", 256, 3, 2

# The usual initializer_range gives a model that repeats one token, so that equal tokens would prove little.
SETTINGS = {"n_layer": 6, "initializer_range": 0.1, "bos_token_id": None, "eos_token_id": None}

TRANSFORMERS_PROGRAM = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
folder, prompt, device = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder).to(device)
tokens = model.generate(**tokenizer(prompt, return_tensors="pt").to(device), max_new_tokens=1)
print(tokenizer.decode(tokens[0]))
"""


def run_decode(driver: str = "cuda") -> Result:
    import torch

    from examples.decoder import decode

    with _saved_model(driver) as (model, folder), rawcuda.Context(driver=driver) as ctx:
        prompt = decode.read_tokenizer(folder / "tokenizer.json").encode(PROMPT).ids
        config = decode.read_config(folder / "config.json")
        decoder = decode.Decoder(ctx, config, decode.load_weights(ctx, folder, config))

        def with_transformers() -> list[int]:
            tokens = model.generate(torch.tensor([prompt], device=driver), max_new_tokens=NEW_TOKENS)
            return list(tokens[0, len(prompt) :].tolist())

        candidates: dict[str, Callable[[], list[int]]] = {
            "transformers": with_transformers,
            "PyTorch with a CUDA graph": _TorchGraph(model, prompt).generate,
            "rawcuda": lambda: list(decoder.generate(prompt, NEW_TOKENS)),
        }
        expected, *others = (generate() for generate in candidates.values())
        figures = {name: NEW_TOKENS / seconds for name, seconds in interleaved(candidates, ROUNDS).items()}

    targets = [
        Target("our time over that of transformers", figures["transformers"] / figures["rawcuda"], 1 / 3)
    ]
    for name, tokens in zip(list(candidates)[1:], others, strict=True):
        differing = sum(ours != theirs for ours, theirs in zip(tokens, expected, strict=True))
        targets.append(
            Target(f"the number of tokens that differ between transformers and {name}", differing, 0)
        )
    title = f"Decoding {NEW_TOKENS} tokens after {len(prompt)}, batch size 1, float32, median of {ROUNDS}"
    return Result(title, "tokens/s", figures, targets, [f"{len(set(expected))} of the tokens are distinct"])


def run_first_token(driver: str = "cuda") -> Result:
    from examples.decoder import decode

    outputs = set()

    def seconds_of(*arguments: str | Path) -> float:
        """Time a new process until it prints, which leaves out the time that it takes to exit."""
        start = time.perf_counter()
        with subprocess.Popen([sys.executable, "-u", *arguments], stdout=subprocess.PIPE) as process:
            assert process.stdout
            output = process.stdout.read(1)
            seconds = time.perf_counter() - start
            outputs.add(output + process.stdout.read())
        if process.returncode or len(outputs) > 1:
            raise SystemExit(
                f"a process ended with status {process.returncode}, and the outputs are {outputs}"
            )
        return seconds

    with _saved_model(driver) as (_, folder):
        first, *later = (
            seconds_of(decode.__file__, folder, PROMPT, "--tokens=1") for _ in range(1 + OUR_STARTS)
        )
        theirs = seconds_of("-c", TRANSFORMERS_PROGRAM, folder, PROMPT, driver)

    figures = {
        "transformers, one run": theirs,
        f"rawcuda, weights kept, slowest of {OUR_STARTS}": max(later),
        "rawcuda, nothing kept or compiled yet": first,
    }
    target = Target("our time with the weights kept over that of transformers", max(later) / theirs, 1 / 5)
    return Result("The time to the first token of a new process, from the page cache", "s", figures, [target])


@contextmanager
def _saved_model(device: str) -> Iterator[tuple[Any, Path]]:
    """Give a random model and its folder. Meanwhile, the keeper and the compiler's cache are new ones."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    with torch.device(device):
        model = GPT2LMHeadModel(GPT2Config(**SETTINGS)).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Biases start as zeros and scales as ones, which could hide a mistake.
            parameter += 0.1 * torch.randn_like(parameter)

    with tempfile.TemporaryDirectory() as home:
        model.save_pretrained(folder := Path(home, "model"))
        _tokenizer(model.config.vocab_size).save(str(folder / "tokenizer.json"))
        own = {"RAWCUDA_DRIVER": device, "RAWCUDA_KEEPER": f"{home}/keeper", "RAWCUDA_CACHE": f"{home}/cache"}
        with mock.patch.dict(os.environ, own):  # The keeper ends when its folder is removed.
            yield model, folder


def _tokenizer(size: int) -> Any:
    """Make a tokenizer of GPT-2's kind, in which the tokens are single bytes and pairs of bytes."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product(alphabet, repeat=2))[: size - len(alphabet)]
    vocabulary = {token: number for number, token in enumerate([*alphabet, *map("".join, merges)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


class _TorchGraph:
    """One token's work on a cache of fixed size, as a graph that the host replays without waiting.

    PyTorch's graph does not keep its inputs alive, so they are all attributes.
    """

    def __init__(self, model: Any, prompt: list[int]) -> None:
        import torch

        config, length = model.config, len(prompt) + NEW_TOKENS
        with torch.device(model.device):
            self.cache = torch.zeros(config.n_layer, 2, config.n_head, length, config.n_embd // config.n_head)
            self.start, self.positions = torch.tensor(prompt + [-1] * NEW_TOKENS), torch.arange(length)
            self.tokens, self.position = self.start.clone(), torch.tensor([0])
        self.model, self.graph = model, torch.cuda.CUDAGraph()
        self._step()  # This sets up cuBLAS, which a capture cannot do.
        with torch.cuda.graph(self.graph):
            self._step()

    def generate(self) -> list[int]:
        self.tokens.copy_(self.start)
        self.position.zero_()
        for _ in range(len(self.tokens) - 1):
            self.graph.replay()
        return list(self.tokens[-NEW_TOKENS:].tolist())

    def _step(self) -> None:
        import torch
        from torch.nn.functional import gelu

        gpt, tokens, position = self.model.transformer, self.tokens, self.position
        x = gpt.wte(tokens[position]) + gpt.wpe(position)
        mask = torch.where(self.positions <= position, 0.0, -torch.inf)
        for block, cached in zip(gpt.h, self.cache, strict=True):
            qkv = block.attn.c_attn(block.ln_1(x)).view(3, gpt.config.n_head, 1, -1)
            cached.index_copy_(2, position, qkv[1:])
            scores = torch.baddbmm(mask, qkv[0], cached[0].mT, alpha=qkv.shape[-1] ** -0.5)
            x = x + block.attn.c_proj((scores.softmax(-1) @ cached[1]).view(1, -1))
            x = x + block.mlp.c_proj(gelu(block.mlp.c_fc(block.ln_2(x)), approximate="tanh"))
        best = self.model.lm_head(gpt.ln_f(x)).argmax(-1)
        known = tokens[position.add_(1)]
        tokens.index_copy_(0, position, torch.where(known < 0, best, known))
