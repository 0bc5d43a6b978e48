"""The example decoder, on a tiny random model, beside a plain GPT-2 in NumPy."""

import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest

from tests.support import needs_package, only_cpu, only_linux, python

tokenizers = pytest.importorskip("tokenizers")
safetensors = pytest.importorskip("safetensors.numpy")

from examples.decoder import decode  # noqa: E402

pytestmark = [only_linux, needs_package("nvidia-cuda-nvrtc")]

# No size is a multiple of a warp, and the size of a head does not divide that of a block.
CONFIG = decode.Config(
    n_embd=48, n_head=2, n_layer=2, n_inner=80, n_positions=12, vocab_size=70, eos_token_id=None
)
PROMPT = [5, 69, 0]
RANDOM = np.random.default_rng(0)
WEIGHTS = {name: RANDOM.normal(0, 0.5, shape).astype(np.float32) for name, shape in CONFIG.shapes()}
WEIGHTS["wpe.weight"] *= 20  # Otherwise the model would repeat one token.


def logits_after(tokens):
    """Compute GPT-2 on the whole sequence, with no cache, in float64."""

    def linear(x, name):
        return x @ WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + CONFIG.layer_norm_epsilon)
        return x * WEIGHTS[f"{name}.weight"] + WEIGHTS[f"{name}.bias"]

    x = WEIGHTS["wte.weight"][tokens].astype(float) + WEIGHTS["wpe.weight"][: len(tokens)]
    for h in (f"h.{layer}" for layer in range(CONFIG.n_layer)):
        qkv = linear(norm(x, f"{h}.ln_1"), f"{h}.attn.c_attn")
        q, k, v = qkv.reshape(len(x), 3, CONFIG.n_head, -1).transpose(1, 2, 0, 3)
        scores = np.tril(np.exp(q @ k.mT / np.sqrt(q.shape[-1])))
        x = x + linear(np.hstack(scores / scores.sum(-1, keepdims=True) @ v), f"{h}.attn.c_proj")
        y = linear(norm(x, f"{h}.ln_2"), f"{h}.mlp.c_fc")
        x = x + linear(y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3))), f"{h}.mlp.c_proj")
    return WEIGHTS["wte.weight"] @ norm(x[-1], "ln_f")


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens[len(prompt) :]


def text_of(tokens):
    return "".join(chr(ord("0") + token) for token in tokens)


@pytest.fixture
def folder(tmp_path):
    """A model's folder, whose tokenizer has one character for each token, and ten more than the model."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **asdict(CONFIG)}))
    safetensors.save_file({f"transformer.{k}": v for k, v in WEIGHTS.items()}, tmp_path / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text_of([n]): n for n in range(80)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def decoder_of(ctx, folder, **settings):
    return decode.Decoder(ctx, replace(CONFIG, **settings), decode.load_weights(ctx, folder, CONFIG))


def test_it_fills_every_position_over_several_launches(ctx, folder, monkeypatch):
    monkeypatch.setattr(decode, "TOKENS_PER_LAUNCH", 4)
    decoder, expected = decoder_of(ctx, folder), greedy(PROMPT, 9)
    assert len(set(expected)) > 2
    assert list(decoder.generate(PROMPT, 9)) == expected
    np.testing.assert_allclose(decoder.logits.download(), logits_after(PROMPT + expected[:-1]), atol=1e-3)
    assert list(decoder.generate([1], 1)) == greedy([1], 1)
    assert list(decoder.generate([1], 0)) == []


def test_the_device_stops_at_a_predicted_end_of_text_but_not_at_one_in_the_prompt(ctx, folder):
    prompt = next([1, end, 2] for end in range(CONFIG.vocab_size) if greedy([1, end, 2], 1) == [end])
    decoder = decoder_of(ctx, folder, eos_token_id=prompt[1])
    assert list(decoder.generate(prompt, 9)) == [prompt[1]]
    assert decoder.position.download() == [3]


def test_the_program_is_clean_in_debug_mode_and_leaves_the_weights_in_the_keeper(keeper, folder):
    for name in ("config.json", "tokenizer.json"):  # Some editors add a byte-order mark.
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig")
    done = python(decode.__file__, folder, text_of(PROMPT[:2]), "--tokens", "2", RAWCUDA_DEBUG="all")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == text_of(PROMPT[:2] + greedy(PROMPT[:2], 2)) + "\n"
    assert keeper.names() == [str(folder)]


def test_saved_truncation_and_padding_do_not_change_the_prompt(folder):
    path = folder / "tokenizer.json"
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "direction": "Right",
        "strategy": {"Fixed": 8},
        "pad_id": 1,
        "pad_type_id": 0,
        "pad_token": "1",
    }
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": truncation, "padding": padding}))
    assert decode.encode(decode.read_tokenizer(path), text_of(PROMPT)) == PROMPT


def setting(**settings):
    text = json.dumps({"model_type": "gpt2", **asdict(CONFIG), **settings})
    return lambda folder: (folder / "config.json").write_text(text)


def writing(name, text):
    return lambda folder: (folder / name).write_text(text)


def removing(name):
    return lambda folder: (folder / name).unlink()


def halving(folder):
    safetensors.save_file({k: v.astype(np.float16) for k, v in WEIGHTS.items()}, folder / "model.safetensors")


@pytest.fixture
def refusal(keeper, folder, monkeypatch, capsys):
    """Run the program, which must keep nothing and print nothing, and return its one line of error."""

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["decode.py", str(folder), "--tokens=1", *arguments])
        with pytest.raises(SystemExit) as caught:
            decode.main()
        assert (keeper.names(), *capsys.readouterr()) == ([], "", "")
        [line] = caught.value.code.splitlines()
        return line

    return run


@only_cpu
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "No such file or directory"),
        (removing("config.json"), "config.json"),
        (removing("tokenizer.json"), "tokenizer.json"),
        (removing("model.safetensors"), "safetensors"),
        (writing("config.json", "{"), "config.json is not valid JSON"),
        (writing("config.json", "[]"), "has the model_type None"),
        (writing("tokenizer.json", "{}"), "tokenizer.json is not a tokenizer"),
        (writing("model.safetensors", "version https://git-lfs.github.com/spec/v1"), "model.safetensors"),
        (setting(model_type="llama"), "has the model_type 'llama', but this program runs only 'gpt2'"),
        (setting(activation_function="relu"), "sets activation_function to 'relu'"),
        (setting(n_head=0), "sets n_head to 0, but it must be a positive integer"),
        (setting(n_positions=10**6), "must be at most 8192"),
        (setting(eos_token_id=[1, 2]), "must be an integer or null"),
        (setting(layer_norm_epsilon="small"), "must be a number"),
        (setting(n_layer="2"), "n_layer"),
        (setting(n_inner=72), "sets n_inner to 72, but it must be a multiple of 16"),
        (setting(n_head=5), "n_embd / n_head"),
        (setting(n_layer=3), "must be float32[48], but it is missing"),
        (setting(n_inner=96), "must be float32[48, 96], but it is float32[48, 80]"),
        (halving, "must be float32[70, 48], but it is float16[70, 48]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_is_refused(refusal, folder, spoil, message):
    spoil(folder)
    assert message in refusal("1")


@only_cpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "the prompt is empty"),
        (["1" * 12], "the prompt's 12 tokens and 1 new ones are more than the model's 12 positions"),
        (["1", "--tokens=-1"], "must be 0 or more, not -1"),
        (["\udcff"], "the prompt is not valid UTF-8"),
        ([text_of([70])], "the prompt has token 70, but the model has only 70 tokens"),
    ],
)
def test_a_bad_prompt_is_refused(refusal, arguments, message):
    assert message in refusal(*arguments)
