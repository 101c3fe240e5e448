"""What quantized weights and a smaller KV type cost: perplexity and top-1 agreement against the unquantized model.

The default text, english.txt, is the prose that opens the proceedings of the Library of Congress's Workshop on
Electronic Texts (1992, edited by James Daly). It is in the public domain, as Project Gutenberg's eBook 53.

With `--gguf`, llama.cpp's `llama-perplexity` scores the same windows. It scores only the second half of each, so
compare its rows in that column. Each is a change against the first file, which should hold the model in 16 bits.
"""

import argparse
import math
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from kvgate.engine.checkpoint import ModelError
from kvgate.engine.execution.devices import choose_device
from kvgate.engine.host import usable_cores
from kvgate.engine.loading import load_model
from kvgate.engine.model.decoder import Decoder
from kvgate.engine.model.weights.quantize import weight_bytes
from kvgate.engine.options import Dtype, EngineOptions, KvDtype, Quantization
from kvgate.engine.runner import build_batch
from kvgate.engine.scheduling.plan import Chunk, blocks_for
from kvgate.engine.text.tokenizer import load_tokenizer
from kvgate.policies.contract.model import DEFAULT_MODEL

WINDOW_TOKENS = 1024  # each starts with an empty context
STEP_TOKENS = 128
PERPLEXITY_LIMITS = {("none", "auto"): 0.002, ("int8", "auto"): 0.01}
CASES = ["none/auto", "int8/auto", "int4/auto", "none/float16", "none/bfloat16", "none/int8", "int8/int8"]


class Predictions(NamedTuple):
    """For each token of the text but a window's first."""

    losses: Tensor  # the negative logarithm of the probability that the model gave it
    choices: Tensor  # the token that the model ranked first in its place

    @property
    def perplexity(self) -> float:
        return math.exp(self.losses.double().mean())

    @property
    def late_perplexity(self) -> float:
        """Of the second half of each whole window."""
        whole = len(self.losses) - len(self.losses) % (WINDOW_TOKENS - 1)
        return math.exp(self.losses[:whole].view(-1, WINDOW_TOKENS - 1)[:, WINDOW_TOKENS // 2 :].double().mean())


def predict(decoder: Decoder, tokens: list[int]) -> Predictions:
    blocks = range(blocks_for(WINDOW_TOKENS))
    decoder.allocate(len(blocks))
    losses, choices = [], []
    for first in range(0, len(tokens), WINDOW_TOKENS):
        window = tokens[first : first + WINDOW_TOKENS]
        for start in range(0, len(window) - 1, STEP_TOKENS):
            targets = torch.tensor(window[start + 1 : start + 1 + STEP_TOKENS])
            batch = build_batch([Chunk(0, window[start : start + len(targets)], start, blocks, None)])
            logits = decoder.forward(replace(batch, logit_rows=np.arange(len(targets), dtype=np.int32))).cpu()
            losses.append(torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
            choices.append(logits.argmax(1))
    return Predictions(torch.cat(losses), torch.cat(choices))


def llama_perplexity(program: str, gguf: Path, text: Path, windows: int) -> float:
    sizes = ["-c", str(WINDOW_TOKENS), "-b", str(WINDOW_TOKENS), "--chunks", str(windows), "-t", str(usable_cores())]
    command = [program, "-m", str(gguf), "-f", str(text), "--no-escape", *sizes]
    printed = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False).stdout
    if not (found := re.search(r"Final estimate: PPL = ([0-9.]+)", printed)):
        raise ValueError(f"{program} gave no perplexity for {gguf}:\n{printed[-500:]}")
    return float(found[1])


def _row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def _case(text: str) -> list[str]:
    quantization, _, kv_dtype = text.partition("/")
    if quantization not in get_args(Quantization) or kv_dtype not in get_args(KvDtype):
        raise argparse.ArgumentTypeError(f"{text!r} is not QUANTIZATION/KV_DTYPE, such as int8/auto or none/int8")
    return [quantization, kv_dtype]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=_case, default=list(map(_case, CASES)), help="QUANTIZATION/KV_DTYPE")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=get_args(Dtype), default="auto", help="of the cases, not of the reference")
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("english.txt"), help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=4096, help="how much of the text to use")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model for llama.cpp, 16 bits first")
    parser.add_argument("--llama-perplexity", default="llama-perplexity", metavar="PROGRAM")
    args = parser.parse_args()

    tokenizer = load_tokenizer(args.model)
    tokens = tokenizer.encode(args.text.read_text("utf-8-sig"))[: max(0, args.tokens)]
    if len(tokens) < 2:
        parser.error("--text and --tokens must give at least two tokens")
    if args.gguf and len(tokens) < 2 * WINDOW_TOKENS:
        parser.error(f"llama-perplexity needs at least {2 * WINDOW_TOKENS} tokens")

    def run(quantization: Quantization, kv_dtype: KvDtype, dtype: Dtype) -> tuple[Predictions, str]:
        options = EngineOptions(args.model, args.device, quantization=quantization, kv_dtype=kv_dtype, dtype=dtype)
        model = load_model(options)
        return predict(model.decoder, tokens), f"{weight_bytes(model.config, quantization, 2) / 1e6:,.1f}"

    exact_type: Literal["float32", "bfloat16"] = "float32" if choose_device(args.device).type == "cpu" else "bfloat16"
    exact, size = run("none", exact_type, exact_type)
    print(f"{args.model}, {len(exact.losses):,} tokens of {args.text.name}, dtype {args.dtype} against {exact_type}\n")
    _row("Weights", "KV", "MB", "Perplexity", "Change, and its standard error", "Same first choice", "Second halves")
    _row(*["---"] * 7)
    _row("none", exact_type, size, f"{exact.perplexity:.3f}", "", "", f"{exact.late_perplexity:.3f}")
    missed = []
    for quantization, kv_dtype in args.cases:
        found, size = run(quantization, kv_dtype, args.dtype)
        change = found.perplexity / exact.perplexity - 1
        error = (1 + change) * (found.losses - exact.losses).std() / math.sqrt(len(exact.losses))
        same = (found.choices == exact.choices).float().mean()
        cells = [f"{found.perplexity:.3f}", f"{change:+.2%} ± {error:.2%}", f"{same:.1%}"]
        _row(quantization, kv_dtype, size, *cells, f"{found.late_perplexity / exact.late_perplexity - 1:+.2%}")
        if not abs(change) <= (limit := PERPLEXITY_LIMITS.get((quantization, kv_dtype), math.inf)):
            missed.append(f"{quantization}/{kv_dtype} changes the perplexity by more than {limit:.1%}")
    peers: list[float] = []
    for gguf in args.gguf:
        peers.append(llama_perplexity(args.llama_perplexity, gguf, args.text, len(tokens) // WINDOW_TOKENS))
        late = f"{peers[-1] / peers[0] - 1:+.2%}" if peers[1:] else f"{peers[0]:.3f}"
        _row(f"llama.cpp, {gguf.name}", "float16", f"{gguf.stat().st_size / 1e6:,.1f}", "", "", "", late)
    if missed:
        raise SystemExit("\n".join(missed))


if __name__ == "__main__":
    try:
        main()
    except (ModelError, OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
