"""Compiles kernels for this CPU, and keeps them on disk.

Loops that are the same for all nets are Python, which Numba compiles. The vector code for a formula or a register tile
is emitted straight to llvmlite, Numba's code generator, which takes a fraction of the time.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import threading
import zlib
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding, ir
from numba import cfunc, njit
from numba.core import event
from numba.extending import register_jitable

from flowlayers.backends.cpu.vectors import CPU_NAME, FEATURES, LANES, REGISTERS
from flowlayers.files import atomic_write

kernel = register_jitable(error_model="numpy", _nrt=False)
"""Marks a Python function that compiled code may call."""

_log = logging.getLogger("flowlayers")
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def native(function: Callable[..., Any], signature: Any) -> Any:
    """Compiles a C-callable function with Numba, or loads it from the cache.

    Numba checks only the file that a cached function stands in. The name, which is also the cache entry's, is
    therefore made to depend on all the source that goes into kernels.
    """
    function.__qualname__ += f"_{_source_digest()}"
    with event.install_listener("numba:compile", _Announcer()):
        return cfunc(signature, cache=_cache_folder() is not None, error_model="numpy", _nrt=False)(function)


@functools.cache
def emitted(emit: Callable[..., None], parameters: tuple[ir.Type, ...], *settings: Hashable) -> int:
    """The address of the function whose body `emit(builder, arguments, *settings)` writes."""
    target = (CPU_NAME, FEATURES, llvmlite.__version__)
    name = f"{emit.__name__.strip('_')}_{digest(repr((settings, target, _source_digest())))}"
    folder = _cache_folder()
    with _lock:
        if address := _engine().get_function_address(name):
            return address  # Another thread has just made it.
        code = _cached_code(folder / f"{name}.o.z") if folder else None
        if code is None:
            code = _machine_code(name, emit, parameters, settings)
            if folder:
                # A full disk costs nothing but the time to compile again.
                with contextlib.suppress(OSError), atomic_write(folder / f"{name}.o.z") as partial:
                    Path(partial).write_bytes(zlib.compress(code))
        _engine().add_object_file(binding.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        return _engine().get_function_address(name)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _cached_code(path: Path) -> bytes | None:
    try:
        return zlib.decompress(path.read_bytes())  # That verifies a checksum; the loader would trust a damaged file.
    except (OSError, zlib.error):
        return None


def _machine_code(name: str, emit: Callable[..., None], parameters: tuple[ir.Type, ...], settings: Any) -> bytes:
    _announce()
    machine, module = _machine(), ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, function.args, *settings)
    builder.ret_void()
    parsed, tuning = binding.parse_assembly(str(module)), binding.create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


@functools.cache
def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(CPU_NAME, FEATURES, opt=2, reloc="pic", codemodel="small", jit=True)


@functools.cache
def _engine() -> binding.ExecutionEngine:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


@functools.cache
def _cache_folder() -> Path | None:
    """Numba tries the package's own folder and then the user's cache, and raises if it may write to neither."""
    try:
        return Path(njit(cache=True)(digest).stats.cache_path)
    except RuntimeError:
        _log.warning("found no folder to cache kernels in, so each run compiles them anew; set NUMBA_CACHE_DIR")
        return None


@functools.cache
def _announce() -> None:
    _log.info("compiling kernels for this CPU; they are cached for later runs")


class _Announcer(event.Listener):
    def on_start(self, _: Any) -> None:
        _announce()

    def on_end(self, _: Any) -> None:
        pass


@functools.cache
def _source_digest() -> str:
    """The sizes of tiles and of scratch memory are compiled in, so the vectors that they follow from count too."""
    folder = Path(__file__).parent
    files = [*sorted(folder.glob("*.py")), folder.parent / "llvm.py", folder.parents[1] / "compiler" / "formula.py"]
    return digest(f"{LANES},{REGISTERS}" + "".join(file.read_text("utf-8") for file in files))
