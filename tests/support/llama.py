"""A real llama-server, on a tiny model with random weights whose greedy replies are all small letters."""

import subprocess
from contextlib import contextmanager, suppress

import gguf
import httpx2
import numpy as np
from tokenizers import Tokenizer

from support.gate import until
from support.programs import free_port, program
from support.tokenizer import CHATML, IM_END, IM_START, VOCAB_SIZE, write_tokenizer

WINDOW_TOKENS = 1024
SLOTS = 3
_WIDTH, _HEADS = 32, 2


def write_gguf(folder, chat_template=CHATML):
    """It has the tokenizer of `write_tokenizer`."""
    tokenizer = Tokenizer.from_file(str(write_tokenizer(folder, chat_template) / "tokenizer.json"))
    writer = gguf.GGUFWriter(path := folder / "tiny.gguf", "llama")
    writer.add_block_count(1)
    writer.add_context_length(WINDOW_TOKENS)
    writer.add_embedding_length(_WIDTH)
    writer.add_feed_forward_length(_WIDTH)
    writer.add_head_count(_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokenizer.id_to_token(token) for token in range(VOCAB_SIZE)])
    writer.add_token_types([gguf.TokenType.NORMAL] * IM_START + [gguf.TokenType.CONTROL] * (VOCAB_SIZE - IM_START))
    writer.add_token_merges(["no merges"])  # llama.cpp wants one, and this one never applies
    writer.add_bos_token_id(IM_START)
    writer.add_eos_token_id(IM_END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat_template)

    rng = np.random.default_rng(0)

    def matrix(rows):
        return rng.normal(0, _WIDTH**-0.5, (rows, _WIDTH)).astype(np.float32)

    head = np.zeros((VOCAB_SIZE, _WIDTH), np.float32)
    head[ord("a") : ord("n")] = matrix(13)
    head[ord("n") : ord("z") + 1] = -head[ord("a") : ord("n")]  # so that some letter always scores above zero
    tensors = {"token_embd": matrix(VOCAB_SIZE), "output": head}
    tensors |= {name: np.ones(_WIDTH, np.float32) for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm")}
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        tensors[f"blk.0.{name}"] = matrix(_WIDTH)
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class LlamaServer:
    def __init__(self, model, *flags):
        port = free_port()
        self.root = f"http://127.0.0.1:{port}"
        self.url = f"{self.root}/v1"
        self.model = model
        self._log = model.with_name(f"{port}.log")
        self._command = [program("llama-server"), "--host", "127.0.0.1", "--port", str(port)]
        self._command += ["--metrics", "--threads", "1", "--parallel", str(SLOTS), "-c", str(SLOTS * WINDOW_TOKENS)]
        self._command += flags
        self.http = httpx2.Client(base_url=self.root, trust_env=False, verify=False)
        self.start()

    def start(self):
        with self._log.open("a") as log:
            self._process = subprocess.Popen([*self._command, "--model", self.model], stdout=log, stderr=log)

    def wait_until_up(self):
        def is_up():
            assert self._process.poll() is None, self._log.read_text()
            with suppress(httpx2.TransportError):
                return self.http.get("/health").is_success

        until(is_up, "llama-server to load")

    def kill(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def llama_server(model, *flags):
    server = LlamaServer(model, *flags)
    try:
        server.wait_until_up()
        yield server
    finally:
        server.http.close()
        server.kill()
