"""Tiny real tokenizers, written as a checkpoint holds them."""

import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

IM_START = 256
IM_END = 257  # the EOS
VOCAB_SIZE = 258
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_CORPUS = (
    "The user asks and the assistant answers, as the system says. Hello there, hello world!\n\n"
    "What is the weather in the north? It is cold, and then it is colder. 日本語の本、日本の話。 café 🙂🙂 a < b"
)


def write_tokenizer(folder, chat_template=CHATML):
    """Ids 0-255 are the bytes, so a text has as many tokens as it has bytes in UTF-8."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (letter for letter in alphabet if ord(letter) > 255)
    vocabulary = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": chat_template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_trained_tokenizer(folder, kind, chat_template, specials, unflagged=()):
    """A BPE tokenizer with merges, of kind `byte_level`, `metaspace` or `prepend` (the older SentencePiece form).

    `specials` start with BOS and EOS. `unflagged` are added tokens that are not marked as special.
    """
    tokenizer = Tokenizer(models.BPE(byte_fallback=kind != "byte_level"))
    if kind == "byte_level":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
        options = {"special_tokens": [f"<0x{byte:02X}>" for byte in range(256)]}
    tokenizer.train_from_iterator([_CORPUS], trainers.BpeTrainer(vocab_size=420, show_progress=False, **options))
    # Training made the fallback bytes added tokens too, which they are not in a real checkpoint.
    tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
    if kind == "prepend":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(list(specials))
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in unflagged])
    bos, eos = map(str, specials[:2])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": bos, "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(chat_template, encoding="utf-8")
    return folder


# Written after the templates of Qwen 2.5 and of Llama 3.1, in fewer words.
HERMES_TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\n<tools>' }}
    {%- for tool in tools %}{{ '\n' + tool | tojson }}{% endfor %}
    {{- '\n</tools>\nPut each call between <tool_call> and </tool_call>.<|im_end|>\n' }}
{%- endif %}
{%- for m in messages %}
    {%- if m.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' + m.content + '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' + m.role + '\n' + m.content }}
        {%- for call in m.tool_calls %}
            {{- '\n<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
            {{- call.function.arguments | tojson + '}\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""
LLAMA_TEMPLATE = r"""
{%- if tools %}{{ '<|im_start|>system\n' + tools | tojson(indent=1) + '<|im_end|>' }}{% endif %}
{%- for m in messages %}
    {{- '<|im_start|>' + m.role | replace('tool', 'ipython') + '\n' }}
    {%- if 'tool_calls' not in m %}
        {{- m.content }}
    {%- elif m.tool_calls | length > 1 %}
        {{- raise_exception('One call at a time.') }}
    {%- else %}
        {%- set function = m.tool_calls[0].function %}
        {{- '{"name": "' + function.name + '", "parameters": ' + function.arguments | tojson + '}' }}
    {%- endif %}
    {{- '<|im_end|>' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' }}"""
