"""Print a prompt and its greedy continuation by a GPT-2 model.

The weights stay in the keeper, so only the first run reads them from disk. The key-value cache is a
reservation, which grows in place. Decoding is one graph that loops on the device.

It needs the packages rawcuda[nvrtc] and tokenizers.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from types import NoneType
from typing import Any

import numpy as np
import tokenizers

import rawcuda

THREADS = 512  # This is the size of a block.
COLUMNS = 16  # One block of a linear layer computes this many outputs.
TOKENS_PER_LAUNCH = 64  # The host looks at the tokens, and grows the cache, this often.
MAX_POSITIONS = 8192  # Attention keeps a score for each position in shared memory.
UNKNOWN = -1  # This marks a token that is yet to be predicted.

# The kernels compute only GPT-2's default for each of these settings.
FIXED_SETTINGS = {
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


class InputError(Exception):
    """A model or a prompt that this program cannot run."""


@dataclass(frozen=True)
class Config:
    """The settings in a model's config.json, with GPT-2's defaults."""

    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 12
    n_inner: int | None = None
    n_positions: int = 1024
    vocab_size: int = 50257
    layer_norm_epsilon: float = 1e-5
    eos_token_id: int | None = 50256

    @property
    def inner_width(self) -> int:
        return self.n_inner or 4 * self.n_embd

    def shapes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        """Yield the name and shape of every weight."""
        width, inner = self.n_embd, self.inner_width
        yield "wte.weight", (self.vocab_size, width)
        yield "wpe.weight", (self.n_positions, width)
        yield "ln_f.weight", (width,)
        yield "ln_f.bias", (width,)
        parts = {
            "ln_1": (width,),
            "attn.c_attn": (width, 3 * width),
            "attn.c_proj": (width, width),
            "ln_2": (width,),
            "mlp.c_fc": (width, inner),
            "mlp.c_proj": (inner, width),
        }
        for layer in range(self.n_layer):
            for part, shape in parts.items():
                yield f"h.{layer}.{part}.weight", shape
                yield f"h.{layer}.{part}.bias", shape[-1:]


class Decoder:
    """A GPT-2 model on the device. Its work for one token is recorded once, as the body of a loop."""

    def __init__(self, ctx: rawcuda.Context, config: Config, weights: Mapping[str, rawcuda.Buffer]) -> None:
        self.config, self.weights, self.kernels = config, weights, compile_kernels(ctx, config)
        width = config.n_embd

        self.x, self.normed, self.attended = (ctx.alloc(width, np.float32) for _ in range(3))
        self.qkv = ctx.alloc(3 * width, np.float32)
        self.inner = ctx.alloc(config.inner_width, np.float32)
        self.logits = ctx.alloc(config.vocab_size, np.float32)
        self.tokens = ctx.alloc(config.n_positions, np.int32)
        # The loop is at `position`, and ends when it reaches `last`. The other two are flags for the graph.
        self.position, self.last, self.must_predict, more = (ctx.alloc(1, np.int32) for _ in range(4))

        # The cache's address never changes, so the graph can use the rows that are added later.
        self.cache = ctx.reserve((config.n_positions, config.n_layer, 2, width), np.float32)
        cache = self.cache.resize(1)
        embeddings = weights["wte.weight"], weights["wpe.weight"]
        end_of_text = UNKNOWN if config.eos_token_id is None else config.eos_token_id

        with ctx.capture() as self.graph:
            more.fill(1)
            with self.graph.while_(more):
                self._launch("embed", self.x, self.must_predict, self.tokens, self.position, *embeddings)
                for layer in range(config.n_layer):
                    self._layer(layer, cache)
                with self.graph.if_(self.must_predict):  # A prompt's tokens only fill the cache.
                    self._predict()
                state = self.position, more, self.last, self.tokens, self.must_predict
                self.kernels["advance"].launch(*state, end_of_text, grid=1, block=1)

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Yield the `count` tokens that follow a prompt, or fewer if one of them ends the text."""
        check_prompt(self.config, prompt, count)
        self.tokens.fill(UNKNOWN)
        self.tokens[: len(prompt)].write(prompt)
        self.position.fill(0)
        end = len(prompt) + count
        for start in range(len(prompt), end, TOKENS_PER_LAUNCH):
            stop = min(start + TOKENS_PER_LAUNCH, end)
            self.cache.resize(stop)
            self.last.fill(stop - 1)
            self.graph.launch()
            for token in self.tokens[start:stop].download().tolist():
                yield token
                if token == self.config.eos_token_id:
                    return

    def _layer(self, layer: int, cache: rawcuda.Buffer) -> None:
        self._normalize(f"h.{layer}.ln_1")
        self._linear(f"h.{layer}.attn.c_attn", self.normed, "Assign", self.qkv)
        self._launch("attend", self.attended, self.qkv, cache, self.position, layer, grid=self.config.n_head)
        self._linear(f"h.{layer}.attn.c_proj", self.attended, "Add", self.x)
        self._normalize(f"h.{layer}.ln_2")
        self._linear(f"h.{layer}.mlp.c_fc", self.normed, "Gelu", self.inner)
        self._linear(f"h.{layer}.mlp.c_proj", self.inner, "Add", self.x)

    def _predict(self) -> None:
        self._normalize("ln_f")
        threads = 32 * len(self.logits)  # That is one warp for each logit.
        self.kernels["unembed"].launch(
            self.logits,
            self.normed,
            self.weights["wte.weight"],
            elements=threads,
            block=THREADS,
        )
        self._launch("choose", self.tokens, self.position, self.logits)

    def _normalize(self, name: str) -> None:
        self._launch("layer_norm", self.normed, self.x, *self._weight_and_bias(name))

    def _linear(self, name: str, x: rawcuda.Buffer, output: str, y: rawcuda.Buffer) -> None:
        self._launch(f"linear<{output}>", y, x, *self._weight_and_bias(name), len(x), grid=len(y) // COLUMNS)

    def _weight_and_bias(self, name: str) -> tuple[rawcuda.Buffer, rawcuda.Buffer]:
        return self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]

    def _launch(self, kernel: str, *arguments: object, grid: int = 1) -> None:
        self.kernels[kernel].launch(*arguments, grid=grid, block=THREADS)


def compile_kernels(ctx: rawcuda.Context, config: Config) -> Mapping[str, rawcuda.Kernel]:
    """Compile kernels.cu for this model's sizes. Later runs find the result in rawcuda's cache."""
    constants = {
        "THREADS": THREADS,
        "COLUMNS": COLUMNS,
        "WIDTH": config.n_embd,
        "HEADS": config.n_head,
        "LAYERS": config.n_layer,
        "POSITIONS": config.n_positions,
        "VOCABULARY": config.vocab_size,
        "EPSILON": config.layer_norm_epsilon,
    }
    return ctx.compile(
        Path(__file__).with_name("kernels.cu"),
        options=[f"-D{name}={value}" for name, value in constants.items()],
        instances=["linear<Assign>", "linear<Add>", "linear<Gelu>"],
    ).kernels


def load_weights(ctx: rawcuda.Context, folder: Path, config: Config) -> dict[str, rawcuda.Buffer]:
    """Get the weights from the keeper, which reads the files only if it does not have them yet."""
    entry = str(folder.resolve())[-255:]  # This is the longest name that an entry can have.
    keeper = rawcuda.Keeper(ctx)
    keeper.load(entry, folder)
    kept = keeper.get(entry, read_only=True)
    weights = {name.removeprefix("transformer."): buffer for name, buffer in kept.items()}
    for name, shape in config.shapes():
        found = f"{weights[name].dtype}{list(weights[name].shape)}" if name in weights else "missing"
        if found != (needed := f"float32{list(shape)}"):
            keeper.drop(entry)
            raise InputError(f"the weight {name} in {folder} must be {needed}, but it is {found}")
    return weights


def read_config(path: Path) -> Config:
    """Read config.json, and refuse a model that the kernels would compute wrongly."""
    try:
        settings = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if kind != "gpt2":
        raise InputError(f"{path} has the model_type {kind!r}, but this program runs only 'gpt2'")
    for name, value in FIXED_SETTINGS.items():
        if settings.get(name, value) != value:
            raise InputError(f"{path} sets {name} to {settings[name]!r}, but only {value!r} is supported")

    config = Config(**{name: settings.get(name, default) for name, default in asdict(Config()).items()})
    for name, is_valid, rule in requirements(config):
        if not is_valid:
            raise InputError(f"{path} sets {name} to {getattr(config, name)!r}, but it must be {rule}")
    return config


def requirements(config: Config) -> Iterator[tuple[str, bool, str]]:
    """Yield a setting, whether it keeps a rule, and that rule. Each rule relies on those before it."""
    for name in ("n_embd", "n_head", "n_layer", "n_positions", "vocab_size"):
        yield name, type(size := getattr(config, name)) is int and size > 0, "a positive integer"
    for name in ("n_inner", "eos_token_id"):
        yield name, type(getattr(config, name)) in (int, NoneType), "an integer or null"
    epsilon = config.layer_norm_epsilon
    yield "layer_norm_epsilon", type(epsilon) in (float, int) and 0 <= epsilon <= 1, "a number from 0 to 1"
    yield "n_embd", config.n_embd % COLUMNS == 0, f"a multiple of {COLUMNS}"
    yield "n_inner", config.inner_width % COLUMNS == 0, f"a multiple of {COLUMNS}"
    yield "n_positions", config.n_positions <= MAX_POSITIONS, f"at most {MAX_POSITIONS}"
    heads_fit = config.n_embd / config.n_head in range(4, THREADS + 1, 4)
    yield "n_head", heads_fit, f"such that n_embd / n_head is a multiple of 4, and at most {THREADS}"


def read_tokenizer(path: Path) -> Any:
    """Read tokenizer.json, and turn off its truncation and padding, which would change the prompt."""
    contents = path.read_bytes()
    try:
        tokenizer = tokenizers.Tokenizer.from_str(contents.decode("utf-8-sig"))
        if tokenizers.__version__.startswith("0."):
            tokenizer.no_truncation()
            tokenizer.no_padding()
            return tokenizer
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    except Exception as error:  # Before version 1.0, tokenizers raises nothing more specific.
        raise InputError(f"{path} is not a tokenizer: {error}") from None


def encode(tokenizer: Any, text: str) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("the prompt is not valid UTF-8") from None
    return list(tokenizer.encode(text).ids)


def check_prompt(config: Config, prompt: Sequence[int], count: int) -> None:
    if not prompt:
        raise InputError("the prompt is empty; give at least one token to continue")
    if count < 0:
        raise InputError(f"the number of new tokens must be 0 or more, not {count}")
    if len(prompt) + count > config.n_positions:
        raise InputError(
            f"the prompt's {len(prompt)} tokens and {count} new ones are more than "
            f"the model's {config.n_positions} positions"
        )
    if max(prompt) >= config.vocab_size:
        raise InputError(
            f"the prompt has token {max(prompt)}, but the model has only {config.vocab_size} tokens"
        )


def continuation(folder: Path, text: str, count: int) -> str:
    config, tokenizer = read_config(folder / "config.json"), read_tokenizer(folder / "tokenizer.json")
    prompt = encode(tokenizer, text)
    check_prompt(config, prompt, count)  # A bad prompt is refused before the model takes any memory.
    with rawcuda.Context() as ctx:
        decoder = Decoder(ctx, config, load_weights(ctx, folder, config))
        return str(tokenizer.decode(list(decoder.generate(prompt, count))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a folder with config.json, tokenizer.json and safetensors")
    parser.add_argument("prompt", help="the text to continue")
    parser.add_argument(
        "--tokens", type=int, default=20, help="how many tokens to add (default: %(default)s)"
    )
    arguments = parser.parse_args()
    try:
        print(arguments.prompt + continuation(arguments.folder, arguments.prompt, arguments.tokens))
    except (InputError, OSError, rawcuda.Error) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
