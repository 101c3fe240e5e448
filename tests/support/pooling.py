"""Servers that embed and rank: a mock that misbehaves on cue, and a real llama-server on a tiny random BERT."""

import base64
import struct
from contextlib import contextmanager

import gguf
import numpy as np
from aiohttp import web
from tokenizers import Tokenizer, processors

from support.llama import LlamaServer
from support.tokenizer import IM_END, IM_START, VOCAB_SIZE, write_tokenizer
from support.upstream import Upstream

EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"
WIDTH = 32
WINDOW_TOKENS = 1024  # longer than the 512 that llama.cpp takes in one batch


def write_encoder_tokenizer(folder):
    """A token for each byte and one at either end, and no chat template."""
    path = str(write_tokenizer(folder, chat_template=None) / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.BertProcessing(("<|im_end|>", IM_END), ("<|im_start|>", IM_START))
    tokenizer.save(path)
    return str(folder)


def vector_of(given):
    return [float(len(given)), 0.5, -2.0]


def honest(body):
    """An input's vector holds its length, and so does a document's score. It lists them last first."""
    if "documents" in body:
        results = [{"index": at, "relevance_score": len(text) / 8} for at, text in enumerate(body["documents"])]
        return {"results": results[::-1]}
    inputs = body["input"] if isinstance(body["input"][0], str | list) else [body["input"]]
    vectors = list(map(vector_of, inputs))
    if body.get("encoding_format") == "base64":
        vectors = [base64.b64encode(struct.pack("<3f", *vector)).decode() for vector in vectors]
    data = [{"object": "embedding", "embedding": vector, "index": at} for at, vector in enumerate(vectors)]
    return {"data": data[::-1], "usage": {"prompt_tokens": sum(len(each) + 2 for each in inputs)}}


class PoolingUpstream(Upstream):
    def __init__(self):
        super().__init__()
        self.otherwise = self.answer_probe

    def answer_probe(self, body):
        return web.json_response(honest(body))


def write_bert(folder, *, ranks):
    """It has the tokenizer of `write_encoder_tokenizer`."""
    tokenizer = Tokenizer.from_file(f"{write_encoder_tokenizer(folder)}/tokenizer.json")
    writer = gguf.GGUFWriter(path := folder / "bert.gguf", "bert")
    writer.add_block_count(1)
    writer.add_context_length(WINDOW_TOKENS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_eps(1e-5)
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([tokenizer.id_to_token(token) for token in range(VOCAB_SIZE)])
    writer.add_token_types([gguf.TokenType.NORMAL] * IM_START + [gguf.TokenType.CONTROL] * (VOCAB_SIZE - IM_START))
    writer.add_token_type_count(1)
    writer.add_token_merges(["no merges"])
    writer.add_bos_token_id(IM_START)
    writer.add_eos_token_id(IM_END)
    writer.add_sep_token_id(IM_END)
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)

    rng = np.random.default_rng(0)
    layers = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down")
    rows = {f"blk.0.{name}": WIDTH for name in layers} | ({"cls": WIDTH, "cls.output": 1} if ranks else {})
    for name, count in (rows | {"token_embd": VOCAB_SIZE, "position_embd": WINDOW_TOKENS}).items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, WIDTH**-0.5, (count, WIDTH)).astype(np.float32))
    for name in ("token_embd_norm", "blk.0.attn_output_norm", "blk.0.layer_output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
        rows[name] = WIDTH
    for name, count in rows.items():
        writer.add_tensor(f"{name}.bias", np.zeros(count, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class _BertServer(LlamaServer):
    def __init__(self, model, flag):
        self._flag = flag
        super().__init__(model)

    def start(self):
        self._command.append(self._flag)
        super().start()


@contextmanager
def bert_server(folder, *, ranks):
    """It may still be loading."""
    server = _BertServer(write_bert(folder, ranks=ranks), "--rerank" if ranks else "--embeddings")
    try:
        yield server
    finally:
        server.http.close()
        server.kill()
