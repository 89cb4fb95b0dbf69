"""The emulator must notice what a GPU would get wrong, or the tests that pass on it would show nothing."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import flowlayers
from tests.emulator.running import FAULT_STATUS, ROOT, emulated_python, read_log, succeeded

# One warp runs the given PTX. %rd1 points to 1,024 words and %rd2 to the lane's own; %r1 is the lane.
# %r8 is the start of shared memory, and %r9 is stored as the result.
WARP = """
import ctypes, numpy as np
from cuda.core import Linker, LinkerOptions, ObjectCode
from flowlayers.backends.cuda import driver

ptx = '''.version 8.0
.target sm_90
.address_size 64
.visible .entry probe(.param .u64 words) {
    .reg .pred %p<4>; .reg .b32 %r<10>; .reg .b64 %rd<8>;
    .shared .align 16 .b8 tile[8192];
    ld.param.u64 %rd1, [words]; mov.u32 %r1, %tid.x; mad.wide.u32 %rd2, %r1, 4, %rd1;
    mov.u32 %r8, tile; mov.u32 %r9, 0;
    BODY
    st.global.u32 [%rd2], %r9; ret;
}'''
with (card := driver.Card(0)):
    cubin = Linker(ObjectCode.from_ptx(ptx.encode()), options=LinkerOptions(arch="sm_90")).link("cubin").code
    stream, words = driver.Stream(card), driver.Array.empty(card, 1024, np.int32)
    driver.PackedLaunch(driver.Function(driver.load_function(cubin, b"probe"), 32), 1, [words]).start(stream)
    print(stream.download(words)[:32].tolist())
"""
OWN_WORD = "mad.lo.u32 %r2, %r1, 4, %r8; st.shared.u32 [%r2], %r1;"


def run_warp(body, **settings):
    return emulated_python(WARP.replace("BODY", body), **settings)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 %r9, [%rd2+3972];", "a read out of bounds"),
        ("st.global.u32 [%rd2+-4], %r1;", "a write out of bounds"),
        ("ld.global.v4.u32 {%r9, %r2, %r3, %r4}, [%rd2];", "misaligned"),
        ("mad.lo.u32 %r2, %r1, 268, %r8; ld.shared.u32 %r9, [%r2];", "shared memory out of bounds"),
        ("brev.b32 %r9, %r1;", "an unknown instruction, `brev"),
        ("add.sat.s32 %r9, %r1, 1;", "an unknown instruction, `add.sat"),
        (OWN_WORD + "ld.shared.u32 %r9, [%r8];", "a race in shared memory"),
        ("ld.shared.u32 %r9, [%r8];" + OWN_WORD, "a race in shared memory"),
        ("setp.lt.u32 %p1, %r1, 5; @%p1 bar.sync 0; @!%p1 bar.sync 0;", "different barriers"),
        ("setp.lt.u32 %p1, %r1, 5; @%p1 ret; shfl.sync.bfly.b32 %r9, %r1, 16, 31, -1;", "takes no part"),
    ],
)
def test_a_kernels_fault_is_named_and_fails_the_process(body, message):
    done = run_warp(body)
    assert done.returncode == FAULT_STATUS and message in done.stderr, done.stderr


def test_lanes_that_part_meet_again_and_fresh_memory_is_nan():
    body = """
    mov.u32 %r2, 0;
    again: add.u32 %r2, %r2, 1; setp.le.u32 %p1, %r2, %r1; @%p1 bra again;
    shfl.sync.bfly.b32 %r3, %r2, 1, 31, -1;
    ld.global.u32 %r4, [%rd2]; setp.nan.f32 %p2, %r4, %r4; selp.b32 %r9, %r3, 0, %p2;
    """
    assert succeeded(run_warp(body)) == f"{[(lane ^ 1) + 1 for lane in range(32)]}\n"


@pytest.mark.parametrize(("stride", "sectors", "conflicts"), [(4, 4, 0), (8, 8, 1), (128, 32, 31)])
def test_sectors_and_bank_conflicts_are_counted(stride, sectors, conflicts, tmp_path):
    body = f"""
    mad.wide.u32 %rd3, %r1, {stride}, %rd1; ld.global.u32 %r3, [%rd3];
    mad.lo.u32 %r2, %r1, {stride}, %r8; st.shared.u32 [%r2], %r3;
    """
    succeeded(run_warp(body, log=tmp_path / "log"))
    launch = read_log(tmp_path / "log")[-1]
    assert (launch["loaded"], launch["loads_need"], launch["bank_conflicts"]) == (sectors, 4, conflicts)


def test_a_dry_run_accepts_launches_and_runs_none():
    assert succeeded(run_warp("ld.global.u32 %r9, [%rd2+8000];", dry=True)) == f"{[0] * 32}\n"


def test_streams_run_late_so_pinned_memory_must_be_left_alone():
    script = """
    import numpy as np
    from flowlayers.backends.cuda import driver
    with (card := driver.Card(0)):
        stream, target = driver.Stream(card), driver.Array.empty(card, 1, np.int32)
        source = driver.pinned_array(card, 1, np.dtype(np.int32))
        for upload in (stream.start_upload, stream.upload):
            source[0] = 1
            upload(target, source)
            source[0] = 2
            print(stream.download(target)[0])
    """
    assert succeeded(emulated_python(script)).split() == ["2", "1"]


def test_numbas_own_launches_run():
    script = """
    import numpy as np
    from numba import cuda

    @cuda.jit
    def halve(x):
        i, j = cuda.grid(2)
        x[i, j] = x[i, j] / 2 + j

    x = np.arange(24.0).reshape(6, 4)
    expected = x / 2 + np.arange(4)
    halve[(2, 2), (3, 2)](x)
    assert (x == expected).all()
    """
    succeeded(emulated_python(script))


TRAINING = """
import numpy as np, flowlayers as fl
images = np.ones((40, 3, 3), np.uint8)
stream = fl.data.Arrays({"image": images, "label": np.zeros(40, int)}, batch_size=2) | fl.Prefetch()
net = fl.Net(fl.layers.SoftmaxLoss()(fl.layers.InnerProduct(3)(fl.Input("image", (3, 3))), fl.Input("label")))
fl.Job(net, train=stream, optimizer=fl.optim.SGD(0.1), steps=20).run(device="cuda", quiet=True)
"""


@pytest.mark.parametrize(
    ("file", "right", "wrong", "message"),
    [
        ("product.py", "cuda.syncthreads()", "pass", "a race in shared memory"),
        ("elementwise.py", "cuda.syncthreads()", "pass", "a race in shared memory"),
        ("uploading.py", "stream.wait_for(self.filled)", "pass", "a race between streams"),
        ("uploading.py", "self.emptied.synchronize()", "pass", "a race between streams"),
        ("elementwise.py", "min(width, int32(value_at(table, task + COLUMNS) - column))", "width", "out of bounds"),
    ],
    ids=["product barrier", "reduce barrier", "event after upload", "event before reuse", "overrun"],
)
def test_a_fault_planted_in_our_own_code_fails_a_job(file, right, wrong, message, tmp_path):
    package = Path(flowlayers.__file__).parent
    shutil.copytree(package, tmp_path / "flowlayers", ignore=shutil.ignore_patterns("__pycache__", "fashion_sample"))
    path = tmp_path / "flowlayers" / "backends" / "cuda" / file
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    done = emulated_python(TRAINING, cwd=tmp_path)
    assert done.returncode == FAULT_STATUS and message in done.stderr, done.stderr[-2000:]


def test_the_same_job_passes_with_no_fault_planted():
    succeeded(emulated_python(TRAINING))


HEADERS = ROOT / "build" / "headers"

# CuTe, which is part of CUTLASS, decides here which lane holds which entry. Nothing of ours does.
CUTE_KERNEL = """
#include <cute/tensor.hpp>
using namespace cute;

extern "C" __global__ void multiply(const tfloat32_t* a, const tfloat32_t* b, float* c) {
  auto left = make_tensor(make_gmem_ptr(a), Layout<Shape<_16, _8>, Stride<_8, _1>>{});
  auto right = make_tensor(make_gmem_ptr(b), Layout<Shape<_8, _8>, Stride<_8, _1>>{});
  auto result = make_tensor(make_gmem_ptr(c), Layout<Shape<_16, _8>, Stride<_8, _1>>{});
  auto mma = make_tiled_mma(SM80_16x8x8_F32TF32TF32F32_TN{});
  auto lane = mma.get_slice(threadIdx.x);
  auto x = lane.partition_fragment_A(left);
  auto y = lane.partition_fragment_B(right);
  auto sums = lane.partition_fragment_C(result);
  copy(lane.partition_A(left), x);
  copy(lane.partition_B(right), y);
  copy(lane.partition_C(result), sums);
  gemm(mma, x, y, sums);
  copy(sums, lane.partition_C(result));
}
"""


@pytest.mark.filterwarnings("ignore:The CUDA driver version is older")
@pytest.mark.skipif(os.environ.get("NUMBA_ENABLE_CUDASIM") == "1", reason="the simulator runs no PTX")
def test_tensor_cores_agree_with_a_kernel_from_nvidias_headers():
    if not HEADERS.is_dir():
        pytest.skip("needs CUTLASS's headers, which `make test` installs")
    from cuda.core import Linker, LinkerOptions, Program, ProgramOptions
    from cuda.pathfinder import find_nvidia_header_directory

    from flowlayers.backends.cuda import driver

    folders = [str(HEADERS / name) for name in ("cutlass_library/source/include", "nvidia/cu13/include")]
    folders += [f"{folders[-1]}/cccl", find_nvidia_header_directory("cudart")]
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-99, 99, shape).astype(np.float32) for shape in ((16, 8), (8, 8), (16, 8)))
    with (card := driver.Card(0)):
        arch = "sm_{}{}".format(*card.capability)
        options = ProgramOptions(arch=arch, std="c++17", include_path=folders, device_as_default_execution_space=True)
        ptx = Program(CUTE_KERNEL, "c++", options).compile("ptx")
        assert b"mma.sync.aligned.m16n8k8" in ptx.code
        cubin = Linker(ptx, options=LinkerOptions(arch=arch)).link("cubin").code
        stream, arrays = driver.Stream(card), [driver.Array.empty(card, x.size, np.float32) for x in (a, b, c)]
        for array, values in zip(arrays, (a, b, c), strict=True):
            stream.upload(array, values)
        driver.PackedLaunch(driver.Function(driver.load_function(cubin, b"multiply"), 32), 1, arrays).start(stream)
        np.testing.assert_array_equal(stream.download(arrays[2]).reshape(16, 8), a @ b.T + c)
