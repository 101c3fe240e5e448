import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import pytest

import support
from kvgate.engine.kernels.cpu import jit
from kvgate.engine.kernels.cpu.target import TARGET, arithmetic_for, target_for
from support.cpu_targets import assemble

# name: (features, triple, cpu, a multiplication of whole registers). The host's own shape is tested in test_decoder.py.
PROCESSORS = {
    "avx512": (
        "+avx512f,+avx512bw,+avx512vnni",
        "x86_64-linux-gnu",
        "cascadelake",
        r"(vfmadd\w+ps|vpmaddwd|vpdp).*zmm",
    ),
    "amx": (
        "+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+amx-bf16",
        "x86_64-linux-gnu",
        "sapphirerapids",
        r"(vfmadd\w+ps|vpmaddwd|vpdp|vdpbf16ps).*zmm|tdpbf16ps\s+%tmm",
    ),
    "zen": (
        "+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+sse4a",
        "x86_64-linux-gnu",
        "znver4",
        r"(vfmadd\w+ps|vpmaddwd|vpdp|vdpbf16ps).*zmm",
    ),
    "avx2": ("+avx2,+f16c,+avxvnni", "x86_64-linux-gnu", "alderlake", r"(vfmadd\w+ps|vpmaddwd|vpdp).*ymm"),
    "neon": ("+neon", "aarch64-linux-gnu", "neoverse-v1", r"(fmla|smlal2?|bfdot|usdot)\s+v\d+\.4s"),
    "plain": ("+sse2", "x86_64-linux-gnu", "x86-64", r"(mulps|pmaddwd).*xmm"),
}
OTHERS = [name for name, (features, _, cpu, _) in PROCESSORS.items() if target_for(features, cpu) != TARGET]
INNER_LOOP = re.compile(r"^(\.LBB\w+):.*\n((?:\s.*\n)+?)\s+(?:j\w+|b\.\w+)\s+\1$", re.MULTILINE)
VECTOR_SPILL = re.compile(r"mm\d.*\(%rsp|\(%rsp.*mm\d|\b[qd]\d+, \[sp")


@pytest.fixture(scope="module")
def builds():
    def build(name):
        command = [sys.executable, "-m", "support.cpu_targets", *PROCESSORS[name][:3]]
        # The plain shape also runs with the plain instruction set, which has no fused multiply-add.
        environment = os.environ | ({"NUMBA_CPU_NAME": "generic"} if name == "plain" else {})
        return subprocess.run(
            command, cwd=Path(support.__file__).parents[1], env=environment, capture_output=True, text=True
        )

    with ThreadPoolExecutor() as pool:
        return dict(zip(OTHERS, pool.map(build, OTHERS), strict=True))


@pytest.mark.parametrize("name", OTHERS)
def test_another_processors_tile_shape_matches_the_reference(builds, name):
    assert builds[name].returncode == 0, builds[name].stderr


@pytest.mark.parametrize("name", PROCESSORS)
def test_every_processors_tiles_stay_in_vector_registers(builds, name):
    features, triple, cpu, multiplication = PROCESSORS[name]
    assemblies = json.loads(builds[name].stdout) if name in OTHERS else assemble(triple, cpu)
    for tile, assembly in assemblies.items():
        loops = [match[2] for match in INNER_LOOP.finditer(assembly) if re.search(multiplication, match[2])]
        assert len(loops) >= (1 if "amx" in tile else target_for(features).tile_rows), tile
        assert [loop for loop in loops if VECTOR_SPILL.search(loop)] == [], tile


@pytest.mark.parametrize(
    ("features", "name", "bfloat16", "bytes_"),
    [
        ("+avx512f,+avx512bw,-avx512vnni", "skylake-avx512", False, False),
        ("+avx512f,+avx512bw,+avx512vnni,+avx512bf16", "cooperlake", False, True),
        ("+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+amx-bf16", "sapphirerapids", True, True),
        ("+avx2,+sse4a", "znver3", False, False),
        ("+avx512f,+avx512bw,+avx512vnni,+avx512bf16,+sse4a", "znver4", True, True),
        ("+neon", "neoverse-n1", False, False),
        ("+neon,+sve", "neoverse-v2", True, True),
    ],
)
def test_auto_rounds_only_where_the_processor_gains_by_it(monkeypatch, features, name, bfloat16, bytes_):
    monkeypatch.setattr("kvgate.engine.kernels.cpu.target.TARGET", target_for(features, name))
    assert arithmetic_for("auto") == (bfloat16, bytes_)
    assert arithmetic_for("bfloat16") == (True, bytes_)
    assert arithmetic_for("float32") == (False, False)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """A package with the real `jit.py`, whose entry point calls into another file."""
    folder = tmp_path / "install"
    folder.mkdir()
    shutil.copy(jit.__file__, folder)
    (folder / "inner.py").write_text("def answer():\n    return 1\n")
    (folder / "outer.py").write_text("def outer():\n    return answer()\n")
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    return folder


def run(install):
    """Call the entry point as a new process would."""
    tools = runpy.run_path(install / "jit.py", run_name="installed_jit")
    answer = tools["compiled"](runpy.run_path(install / "inner.py", run_name=__name__)["answer"])
    entry = tools["entry_point"](runpy.run_path(install / "outer.py", {"answer": answer}, __name__)["outer"])
    return entry(), "cached" if entry.stats.cache_hits else "compiled"


def test_the_cache_is_used_until_any_file_changes(install):
    assert run(install) == (1, "compiled")
    assert run(install) == (1, "cached")
    (install / "inner.py").write_text("def answer():\n    return 2\n")
    assert run(install) == (2, "compiled")


def test_another_processor_does_not_share_the_cache(install, monkeypatch):
    assert run(install) == (1, "compiled")
    monkeypatch.setattr("kvgate.engine.kernels.cpu.target.FEATURES", "+other")
    assert run(install) == (1, "compiled")


def test_a_read_only_install_caches_in_the_home_folder(install):
    (install / "__pycache__").touch()  # unlike permissions, this stops root too
    assert run(install) == (1, "compiled")
    assert run(install) == (1, "cached")


def test_with_nowhere_to_write_the_kernels_still_run(install, tmp_path, caplog):
    (install / "__pycache__").touch()
    (tmp_path / "home").touch()
    assert run(install) == (1, "compiled")
    assert "NUMBA_CACHE_DIR" in caplog.text
    callback = runpy.run_path(install / "jit.py", run_name="installed_jit")["callback"]
    assert callback(runpy.run_path(install / "inner.py", run_name=__name__)["answer"], numba.int64()).ctypes() == 1
