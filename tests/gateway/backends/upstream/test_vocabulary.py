"""A tokenizer that is rebuilt from a real llama-server gives that server's tokens."""

import asyncio
import json
import math
from pathlib import Path

import gguf
import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from kvgate.gateway.backends.upstream.errors import UpstreamError
from kvgate.gateway.backends.upstream.vocabulary import fetch_tokenizer, may_name_a_tokenizer
from kvgate.policies.contract.model import UpstreamKind, UpstreamSpec
from support.llama import llama_server
from support.upstream import upstreams

ROOT = Path(__file__).parents[4]
PROSE = (ROOT / "benchmarks/english.txt").read_text()
OTHER = "In 2027 we'LL pay $1234567.89;\n\n    getHTTPResponse(x_1)\tGröße, привет, 你好世界 👍 [] <>"
CONTROLS = ["<unk>", "<s>", "</s>", "[INST]"]
TEMPLATE = "{% for message in messages %}[INST]{{ message.content }}</s>{% endfor %}"
NORMAL, CONTROL, BYTE = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL, gguf.TokenType.BYTE


def trained(model, trainer, pre_tokenizer, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    tokenizer.train_from_iterator([PROSE[:12000], *[OTHER] * 20], trainer)
    return sorted(tokenizer.get_vocab(), key=tokenizer.token_to_id), json.loads(tokenizer.to_str())["model"]


def byte_level(writer, words):
    """Trained on whole lines, so that it has tokens which only some ways of splitting words can reach."""
    trainer = trainers.BpeTrainer(vocab_size=1500, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    pieces = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(" ", "merged_with_next"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokens, model = trained(models.BPE(), trainer, pieces)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(words)
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    return tokens, [NORMAL] * len(tokens)


def sentencepiece(writer):
    tokens, _ = trained(models.BPE(), trainers.BpeTrainer(vocab_size=1000), pre_tokenizers.Metaspace())
    tokens = [token for token in tokens if not {"\n", "\t", "👍"} & set(token)]
    writer.add_tokenizer_model("llama")
    writer.add_token_scores([-float(rank) for rank in range(len(CONTROLS) + 256 + len(tokens))])
    return [f"<0x{byte:02X}>" for byte in range(256)] + tokens, [BYTE] * 256 + [NORMAL] * len(tokens)


def wordpiece(writer):
    trainer, words = trainers.WordPieceTrainer(vocab_size=1000), pre_tokenizers.BertPreTokenizer()
    tokens, _ = trained(models.WordPiece(), trainer, words, normalizers.BertNormalizer())
    tokens = list(dict.fromkeys([*tokens, *"q9z7j", *(f"##{letter}" for letter in "q9z7j")]))
    writer.add_tokenizer_model("bert")
    writer.add_sep_token_id(2)
    return [token[2:] if token.startswith("##") else f"▁{token}" for token in tokens], [NORMAL] * len(tokens)


def unigram(writer):
    tokens, _ = trained(models.BPE(), trainers.BpeTrainer(vocab_size=1000), pre_tokenizers.Metaspace())
    tokens = [token for token in tokens if not {"\n", "\t"} & set(token)]
    writer.add_tokenizer_model("t5")
    writer.add_add_space_prefix(True)
    writer.add_token_scores([-math.log(rank + 9) for rank in range(len(CONTROLS) + len(tokens))])
    return tokens, [NORMAL] * len(tokens)


def write_model(folder, vocabulary, *arguments):
    writer = gguf.GGUFWriter(path := folder / "model.gguf", "llama")
    writer.add_block_count(1)
    writer.add_context_length(1024)
    writer.add_embedding_length(32)
    writer.add_feed_forward_length(32)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens, types = vocabulary(writer, *arguments)
    writer.add_token_list(CONTROLS + tokens)
    writer.add_token_types([CONTROL] * len(CONTROLS) + types)
    writer.add_unk_token_id(0)
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(True)
    writer.add_chat_template(TEMPLATE)
    shapes = {"token_embd": (len(CONTROLS) + len(tokens), 32), "output_norm": 32}
    shapes |= {f"blk.0.{name}_norm": 32 for name in ("attn", "ffn")}
    shapes |= {f"blk.0.attn_{name}": (32, 32) for name in ("q", "k", "v", "output")}
    shapes |= {f"blk.0.ffn_{name}": (32, 32) for name in ("gate", "up", "down")}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def fetch(*urls):
    return asyncio.run(fetch_tokenizer(UpstreamSpec(UpstreamKind.LLAMA_CPP, urls, "any"), None, None))


def servers_tokens(server, text):
    return server.http.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]


@pytest.mark.parametrize(
    "vocabulary",
    [
        *((byte_level, words) for words in ("gpt-2", "smollm", "llama-bpe", "qwen2", "gpt-4o")),
        (sentencepiece,),
        (wordpiece,),
        (unigram,),
    ],
    ids=lambda vocabulary: "-".join([vocabulary[0].__name__, *vocabulary[1:]]),
)
def test_counts_are_within_a_hundredth_of_the_servers_for_each_kind_of_vocabulary(tmp_path, vocabulary):
    with llama_server(write_model(tmp_path, *vocabulary)) as server:
        tokenizer = fetch(server.url)
        for text in (PROSE[12000:], "We'LL pay $1234567.89 in 2027 for getHTTPResponse(x_1). " * 20):
            assert len(tokenizer.encode(text)) == pytest.approx(len(servers_tokens(server, text)), rel=0.01)
        assert tokenizer.encode("the") == servers_tokens(server, "the")
        assert {slot.get("id_task", -1) for slot in server.http.get("/slots").json()} == {-1}, "no slot was used"


@pytest.mark.parametrize("vocabulary", [(byte_level, "qwen2"), (sentencepiece,)], ids=["bytes", "characters"])
def test_the_control_tokens_the_template_and_parts_of_characters_are_the_servers(tmp_path, vocabulary):
    with llama_server(write_model(tmp_path, *vocabulary)) as server:
        tokenizer = fetch(server.url)
        text = "Ünïcödé 한국어 👍"
        assert tokenizer.encode(text) == servers_tokens(server, text)
        assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))).decode().strip() == text
        assert tokenizer.escape({"content": "a [INST] [b]"}) == {"content": "a [\u2063INST] [b]"}
        messages = [{"role": "user", "content": "What is the time?"}]
        usage = server.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1}).json()["usage"]
        assert len(tokenizer.encode_chat(messages)) == usage["prompt_tokens"]


def test_a_replica_that_tells_nothing_is_passed_over(tmp_path):
    with llama_server(write_model(tmp_path, sentencepiece)) as server, upstreams(1) as [other]:
        other.answer_probe = lambda body: [b'{"tokens": "no"}']
        with pytest.raises(UpstreamError, match="does not describe its tokenizer"):
            fetch(other.url)
        assert fetch(other.url, server.url).encode("the") == servers_tokens(server, "the")


def test_only_a_folder_or_a_hub_id_with_an_owner_is_looked_up(tmp_path):
    names = ["org/model", str(tmp_path), "gpt2", "models/a.gguf", "org/a-GGUF", "org/a:Q4", "/models/a", "x" * 5000]
    assert list(filter(may_name_a_tokenizer, names)) == names[:2]
