"""Products with packed weights, against the matrices that were packed."""

import pytest
import torch

from kvgate.engine.kernels.packed import pack
from kvgate.engine.model.weights.base import QuantizedMatrix
from kvgate.engine.model.weights.rounding import quantize
from support.kernel_targets import GPU_BFLOAT16, REFERENCE, on, targets
from support.quantized import dequantize

pytest.importorskip("triton")


def at_load(kind):
    return lambda outputs, inputs: quantize(torch.randn(outputs, inputs) * inputs**-0.5, kind)


def published(kind, group, has_zeros=False):
    """Every code occurs, and the scales are not exact in float16."""

    def make(outputs, inputs):
        peak = {"int4": 8, "int8": 128, "fp8": 448}[kind]
        codes = torch.randint(-peak, peak, (outputs, inputs)).to(torch.float8_e4m3fn if kind == "fp8" else torch.int8)
        shape = (outputs, -(-inputs // (group or inputs)))
        scales = (0.5 + torch.rand(shape)) / peak * inputs**-0.5
        zeros = torch.randint(-4, 4, shape).float() if has_zeros else None
        return QuantizedMatrix(kind, codes, scales, zeros, group or inputs)

    return make


FORMATS = {
    **{kind: at_load(kind) for kind in ("int8", "int4", "fp8")},
    "int4 by row": published("int4", None),
    "int4 in 64s": published("int4", 64),
    "int4 in 96s with zeros": published("int4", 96, has_zeros=True),
    "int4 in 256s with zeros": published("int4", 256, has_zeros=True),
    "int8 by row with zeros": published("int8", None, has_zeros=True),
    "int8 in 32s": published("int8", 32),
    "fp8 in 128s": published("fp8", 128),
}


def assert_product_matches(target, name, rows, outputs, inputs, addend=None):
    if "fp8" in name and target.device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no fp8")
    matrix = FORMATS[name](outputs, inputs)
    packed = pack(matrix, target.device)
    fused = target.nans(rows, inputs + 16)  # whatever is read past a row's end spoils the result
    fused[:, :inputs] = target.normal(rows, inputs)
    x = fused[:, :inputs]
    expected = x.float() @ dequantize(matrix).T.to(target.device) + (0 if addend is None else addend)
    for kernels in (REFERENCE, target.kernels):
        target.assert_close(kernels.quantized_matmul(x, packed, addend), expected.to(target.dtype))


@on(targets("cpu", "float32", "float16") + GPU_BFLOAT16)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_read_at_sizes_that_fit_no_tile(target, name):
    assert_product_matches(target, name, rows=3, outputs=70, inputs=301)


@on(targets("cpu", "float16") + GPU_BFLOAT16)
@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 1700), (17, 1100), (130, 64)])
def test_a_bias_or_a_residual_is_added_once_however_the_work_is_split(target, name, rows, inputs):
    addend = target.normal(130) if rows == 17 else target.normal(rows, 130)
    assert_product_matches(target, name, rows, 130, inputs, addend)


@on(GPU_BFLOAT16)
@pytest.mark.parametrize("name", ["int8", "int4", "fp8"])
@pytest.mark.parametrize("rows", [1, 48, 1000])
def test_a_product_is_right_at_full_size(target, name, rows):
    assert_product_matches(target, name, rows, 1024, 14_336, target.normal(rows, 1024))


@pytest.mark.parametrize(("name", "bits"), [("int8", 8), ("fp8", 8), ("int4", 5)])
def test_a_packed_weight_takes_its_own_bits_and_little_more(name, bits):
    packed = pack(FORMATS[name](128, 1024), torch.device("cpu"))
    assert 8 * (packed.codes.nbytes + packed.table.nbytes) / (128 * 1024) == pytest.approx(bits, abs=0.1)
