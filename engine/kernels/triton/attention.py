"""Paged attention: a step's decodes and its prefill chunks each go to the kernel shaped for them."""

from torch import Tensor

from kvgate.engine.kernels.interface import KvCache, Pages
from kvgate.engine.kernels.triton.checks import FLOATS, INDICES, check, check_cache
from kvgate.engine.kernels.triton.decode import attend_decodes
from kvgate.engine.kernels.triton.prefill import attend_chunks
from kvgate.engine.kernels.triton.tiles import Gpu
from kvgate.engine.scheduling.plan import blocks_for

MAX_HEAD_DIM = 256  # a wider head's tiles would not fit in shared memory


def attention(gpu: Gpu, query: Tensor, cache: KvCache, pages: Pages, window: int | None = None) -> Tensor:
    check("query", query, (None, None, None), FLOATS, query.device)
    check_cache(cache, like=query)
    _check_pages(pages, query)
    _, heads, head_dim = query.shape
    if heads % cache.keys.shape[1]:
        raise ValueError(f"{heads} query heads do not divide among {cache.keys.shape[1]} KV heads")
    if head_dim > MAX_HEAD_DIM:
        raise ValueError(f"head_dim is {head_dim}; the Triton kernels take at most {MAX_HEAD_DIM}")
    has_chunks = pages.decodes < pages.context_lengths.shape[0]
    # Padding rows that held leftovers would each choose experts of their own, whose weights would then be read.
    out = query.new_zeros(query.shape) if has_chunks else query.new_empty(query.shape)
    if pages.decodes:
        attend_decodes(gpu, query, cache, pages, out, window)
    if has_chunks:
        attend_chunks(gpu, query, cache, pages, out, window)
    return out


def _check_pages(pages: Pages, query: Tensor) -> None:
    check("block_tables", pages.block_tables, (None, None), INDICES, query.device)
    sequences, table_blocks = pages.block_tables.shape
    check("starts", pages.starts, (sequences + 1,), INDICES, query.device)
    check("context_lengths", pages.context_lengths, (sequences,), INDICES, query.device)
    if not 0 <= pages.decodes <= min(sequences, query.shape[0]):
        raise ValueError(f"{pages.decodes} decodes in a step of {sequences} sequences and {query.shape[0]} rows")
    if blocks_for(pages.longest_context) > table_blocks:
        raise ValueError(f"tables of {table_blocks} blocks cannot hold a context of {pages.longest_context} tokens")
