"""Compile functions with Numba, and keep their machine code on disk wherever that is possible.

Numba's own `cache=True` fails where no folder is writable. It also watches only a function's own
file, though the machine code holds the code and the constants of other modules too. So our cache
files are named after a digest of the whole package's source.

`_define_cache` and `_compile_inlined` use private classes of Numba, only for speed. Each imports
its own, and wherever it fails, Numba's public way takes its place.
"""

import gc
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache, update_wrapper
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numba
from llvmlite.binding import get_host_cpu_name
from numba import types
from numba.extending import intrinsic
from xxhash import xxh3_64

P = ParamSpec("P")
T = TypeVar("T")

Lower = Callable[[Any, Any, Any, Any], Any]
"""Emits the code of a call, as `numba.extending.intrinsic` asks."""


def compiled(function: Callable[..., Any], **options: Any) -> Any:
    """`numba.njit` with these options, without the GIL, and with a cache that is never stale."""
    name = function.__qualname__
    dispatcher = numba.njit(function, nogil=True, no_cfunc_wrapper=True, **options)
    if numba.config.DISABLE_JIT:
        return dispatcher
    dispatcher.compile = _pausing_collection()(dispatcher.compile)
    with suppress(Exception):  # Such as where the source is not a file, or no folder is writable.
        source, digest = Path(function.__code__.co_filename), _hash_package()
        function.__qualname__ = f"{name}.{digest}"
        with suppress(Exception):
            dispatcher._cache = _define_cache()(function)
        if dispatcher.stats.cache_path is None:
            dispatcher.enable_caching()
        _remove_stale_files(dispatcher.stats.cache_path, source.stem, digest)
    function.__qualname__ = name
    return dispatcher


def get_processor() -> str:
    """The model that code is compiled for. The cache serves no other."""
    return str(numba.config.CPU_NAME or get_host_cpu_name())


class _AcceptsReadOnly:
    """Lets Numba use a read-only cache folder that is filled, as by an image's build."""

    def __init__(self, function: Callable[..., Any], source: str) -> None:
        super().__init__(function, source)  # type: ignore[call-arg]
        self._pattern = f"{Path(source).stem}.{function.__qualname__}-*.nbi"

    def ensure_cache_path(self: Any) -> None:
        try:
            super().ensure_cache_path()  # type: ignore[misc]
        except OSError:
            if not any(Path(self.get_cache_path()).glob(self._pattern)):
                raise


@cache
def _define_cache() -> Any:
    """Numba's class of caches, changed so that it reads a folder that it cannot write to."""
    from numba.core import caching

    class Cache(caching.FunctionCache):  # type: ignore[misc]
        class _impl_class(caching.CompileResultCacheImpl):  # type: ignore[misc]
            _locator_classes = tuple(
                type(locator.__name__, (_AcceptsReadOnly, locator), {})
                for locator in caching.CompileResultCacheImpl._locator_classes
            )

        def _guard_against_spurious_io_errors(self) -> AbstractContextManager[None]:
            """Ignore a full disk or another user's cache file, which only cost a compilation."""
            return suppress(OSError)

    return Cache


@contextmanager
def _pausing_collection() -> Iterator[None]:
    """Pause garbage collection, which would take a quarter of the time of compiling."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def inlined(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a function that only compiled code calls. It becomes part of its callers.

    It counts no references, so it cannot allocate an array or return one. It is compiled anew for
    each value of an argument named `n_lanes`, and for no other constant or width of integer.
    """
    names = function.__code__.co_varnames

    @cache
    def compile_for(*kinds: Any) -> tuple[Any, Lower]:
        try:
            return _compile_inlined(function, kinds)
        except numba.TypingError:  # The function itself is at fault.
            raise
        except Exception:
            return _compile_plainly(function, kinds)

    def infer(typer: Any, *kinds: Any) -> Any:
        named = zip(names, kinds, strict=False)
        return compile_for(*(kind if name == "n_lanes" else _widen(kind) for name, kind in named))

    # Numba reads the parameters from the signature, and takes the first for its own.
    signature = inspect.signature(function)
    parameters = [inspect.signature(infer).parameters["typer"], *signature.parameters.values()]
    update_wrapper(infer, function)
    vars(infer)["__signature__"] = signature.replace(parameters=parameters)
    return cast(Callable[P, T], intrinsic(prefer_literal=True)(infer))


def _widen(kind: Any) -> Any:
    """The type of a constant in general, and int64 for int32, so that one compilation serves."""
    return types.int64 if kind == types.int32 else types.unliteral(kind)


def _compile_inlined(function: Callable[..., Any], kinds: tuple[Any, ...]) -> tuple[Any, Lower]:
    """The signature for these types, and what emits a call. It makes no machine code."""
    from numba.core import codegen, compiler
    from numba.core.registry import cpu_target

    class Library(codegen.JITCodeLibrary):  # type: ignore[misc]
        """Skips optimising and machine code, which Numba makes again for each caller anyway."""

        def _optimize_final_module(self) -> None:
            pass

        def _finalize_final_module(self) -> None:
            self._finalized = True

    class Pipeline(compiler.CompilerBase):  # type: ignore[misc]
        """Skips the passes for closures and array expressions, which such a function lacks."""

        def define_pipelines(self) -> list[Any]:
            manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
            skipped = "InlineClosureLikes", "NopythonRewrites"
            manager.passes = [each for each in manager.passes if each[0].__name__ not in skipped]
            manager.finalize()
            return [manager]

    flags, target, typer = compiler.Flags(), cpu_target.target_context, cpu_target.typing_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline, flags.error_model = True, "numpy"
    library = Library(target.codegen(), function.__name__)
    result = compiler.compile_extra(
        typer, target, function, kinds, None, flags, {}, library, Pipeline
    )
    description = result.fndesc
    library.finalize()  # A fault must show now, and not in a caller.

    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        context.add_linking_libs([library])
        return context.call_internal(builder, description, call, args)

    return result.signature, lower


def _compile_plainly(function: Callable[..., Any], kinds: tuple[Any, ...]) -> tuple[Any, Lower]:
    """Like `_compile_inlined`, but through `njit`, which takes longer."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    dispatcher = numba.njit([kinds], forceinline=True, error_model="numpy", **options)(function)

    def lower(context: Any, builder: Any, call: Any, args: Any) -> Any:
        return context.get_function(numba.typeof(dispatcher), call)(builder, args)

    return dispatcher.nopython_signatures[0], lower


@cache
def _hash_package() -> str:
    """A digest of all Python files in the package."""
    digest = xxh3_64()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@cache
def _remove_stale_files(folder: str, module: str, digest: str) -> None:
    for path in Path(folder).glob(f"{module}.*.nb[ci]*"):
        if digest not in path.name:
            path.unlink(missing_ok=True)


@intrinsic
def trailing_zeros(typing_context: Any, word: Any) -> Any:
    """The number of zero bits below the lowest one bit; 64 for zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], context.get_constant(types.boolean, False))

    return types.int64(types.uint64), generate
