"""Images, and a tiny random projector with which `support.llama`'s model takes them."""

import base64
import struct
import zlib

import gguf
import numpy as np

_SIDE, _PATCH, _WIDTH = 64, 4, 32


def png_url(seed=0, side=8):
    """A `data:` URL of noise, which takes about four bytes a pixel."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    rows = np.random.default_rng(seed).integers(0, 256, (side, 1 + 3 * side), np.uint8)
    rows[:, 0] = 0  # each row's filter
    header = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows.tobytes(), 0)) + chunk(b"IEND", b"")
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + chunks).decode()


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


def text(words):
    return {"type": "text", "text": words}


def write_projector(folder):
    """It has the shape of Gemma 3's."""
    writer = gguf.GGUFWriter(path := folder / "projector.gguf", "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type("gemma3")
    writer.add_vision_image_size(_SIDE)
    writer.add_vision_patch_size(_PATCH)
    writer.add_vision_embedding_length(_WIDTH)
    writer.add_vision_feed_forward_length(_WIDTH)
    writer.add_vision_projection_dim(_WIDTH)
    writer.add_vision_block_count(1)
    writer.add_vision_head_count(2)
    writer.add_vision_attention_layernorm_eps(1e-5)
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)

    shapes = {"v.patch_embd": (_WIDTH, 3, _PATCH, _PATCH), "v.position_embd": ((_SIDE // _PATCH) ** 2, _WIDTH)}
    layer = [f"v.blk.0.{name}" for name in ("attn_q", "attn_k", "attn_v", "attn_out", "ffn_up", "ffn_down")]
    shapes |= dict.fromkeys([*layer, "mm.input_projection"], (_WIDTH, _WIDTH))
    shapes |= dict.fromkeys(["v.blk.0.ln1", "v.blk.0.ln2", "mm.soft_emb_norm"], (_WIDTH,))
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", rng.normal(0, 1, shape).astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
