"""Python imports this at start-up in each process under `run`.

It does the two things that the stand-in driver cannot do from where it stands. All other host code runs as it ships.
"""

import dataclasses
import importlib.abc
import importlib.util
import os
import struct
import sys

PTX_MARK = b"PTX follows\n"


def elf_size(cubin):
    program_table, section_table = struct.unpack_from("QQ", cubin, 32)
    program_size, programs, section_size, sections = struct.unpack_from("4H", cubin, 54)
    return max(program_table + program_size * programs, section_table + section_size * sections)


def keep_ptx(core):
    """A driver is handed machine code. So each cubin gets a tail: the PTX that the linker assembled it from."""
    real = core.Linker

    class Linker:
        def __init__(self, *codes, options):
            self._codes, self._options, self._real = codes, options, real(*codes, options=options)

        def __getattr__(self, name):
            return getattr(self._real, name)

        def link(self, target):
            linked = self._real.link(target)
            if target != "cubin":
                return linked
            if self._options.link_time_optimization:
                source = real(*self._codes, options=dataclasses.replace(self._options, ptx=True)).link("ptx")
            else:
                (source,) = self._codes
            cubin = bytes(linked.code)
            return core.ObjectCode.from_cubin(cubin[: elf_size(cubin)] + PTX_MARK + bytes(source.code) + b"\0")

    core.Linker = Linker


def skip_self_check(module):
    """A card that runs no kernel would rightly fail it."""
    module.check = lambda device: None


class AfterImport(importlib.abc.MetaPathFinder):
    """Calls `patch(module)` once a module has been imported, so that a process that never does so pays nothing."""

    def __init__(self, name, patch):
        self._name, self._patch = name, patch

    def find_spec(self, name, path, target=None):
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, AfterImport("cuda.core", keep_ptx))
if os.environ.get("EMULATOR_DRY") == "1":
    sys.meta_path.insert(0, AfterImport("flowlayers.backends.cuda.self_check", skip_self_check))
