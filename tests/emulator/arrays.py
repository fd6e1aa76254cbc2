"""A stand-in for `cupy.ndarray`. Like the real one, it does not mix with NumPy arrays."""

import operator
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np

from tests.emulator.cards import Device, thread, use_card

METHODS = ("all", "any", "argmax", "astype", "copy", "max", "mean", "min", "reshape")
METHODS += ("sum", "take", "view")
ATTRIBUTES = ("dtype", "flags", "itemsize", "nbytes", "ndim", "shape", "size")

events = Counter()
"""How often the host has waited for the device ("sync") and sent it an array ("upload")."""

launches = Counter()
"""The array operations ("array") and our own kernels ("kernel"). Each is one launch or more."""

_arrays_by_pointer = weakref.WeakValueDictionary()


class ndarray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, host, card=None):
        self.host, self.card = np.asarray(host), thread.index if card is None else card

    def __repr__(self):
        return f"emulated {self.host!r}"

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __dlpack__(self):
        return self

    def __dlpack_device__(self):
        return (2, self.card)

    def __len__(self):
        return len(self.host)

    def __getitem__(self, index):
        _wait_for_masks(index)
        return lift(operator.getitem)(self, index)

    def __setitem__(self, index, value):
        card, indices = use_card(*list_arrays((self, index, value))), list_arrays(index)
        _wait_for_masks(index)
        launches["array"] += 1
        if len(indices) > 1:  # CuPy joins them into one, of 64 bits.
            joined = np.empty(np.broadcast_shapes(*(each.shape for each in indices)), np.int64)
            card.pool.allocate(joined.nbytes, joined)
        self.host[unwrap(index)] = unwrap(value)

    def __matmul__(self, other):
        raise ImportError("libcublas.so: cannot open shared object file: the extras omit cuBLAS")

    @property
    def T(self):
        return lift(np.transpose)(self)

    @property
    def data(self):
        _arrays_by_pointer[self.host.ctypes.data] = self
        return SimpleNamespace(ptr=self.host.ctypes.data)

    @property
    def device(self):
        return Device(self.card)

    def ravel(self):
        """Unlike NumPy's, it gives a strided view where it can."""
        return self.reshape(-1)

    def set(self, arr, stream=None):
        assert (arr.shape, arr.dtype) == (self.shape, self.dtype)
        events["upload"] += 1
        with self.device:
            self.host[...] = arr

    def get(self):
        events["sync"] += 1
        with self.device:
            use_card()
            return self.host.copy()


def _wait_for_masks(index):
    """CuPy reads back how many elements a mask selects, also to assign to them."""
    events.update("sync" for array in list_arrays(index) if array.dtype == bool)


def allocate(host):
    """A device array whose memory comes from the current card's pool."""
    host = np.asarray(host)
    use_card().pool.allocate(host.nbytes, host if host.base is None else host.base)
    return ndarray(host)


def find_array(pointer):
    """The living array whose `data.ptr` this was, or None."""
    return _arrays_by_pointer.get(pointer)


def list_arrays(argument):
    if isinstance(argument, tuple | list):
        return [array for item in argument for array in list_arrays(item)]
    return [argument] if isinstance(argument, ndarray) else []


def unwrap(argument):
    if isinstance(argument, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if isinstance(argument, tuple | list):
        return type(argument)(map(unwrap, argument))
    return argument.host if isinstance(argument, ndarray) else argument


def lift(function, count_waits=lambda *args, **kwargs: 0):
    """Make a NumPy function take and give device arrays; a reduction gives one of no axes.

    `count_waits` tells from the arguments how often CuPy's function waits for the device.
    """

    def lifted(*args, **kwargs):
        events.update(["sync"] * count_waits(*args, **kwargs))
        with np.errstate(all="ignore"):
            result = function(*unwrap(args), **{key: unwrap(arg) for key, arg in kwargs.items()})
        inputs = list_arrays([*args, *kwargs.values()])
        is_in_place = any(result is array.host for array in inputs)
        if inputs and not is_in_place and _is_view(result, inputs[0].host):
            return ndarray(result, inputs[0].card)  # It needs no kernel, and so no card.
        use_card(*inputs)
        launches["array"] += 1
        if is_in_place or result is None:
            return ndarray(result)
        return tuple(map(allocate, result)) if isinstance(result, tuple) else allocate(result)

    return lifted


def _is_view(result, host):
    owner = host if host.base is None else host.base
    return getattr(result, "base", None) is owner


def _download(convert):
    return lambda self, *args: convert(self.get(), *args)


def _reflect(function):
    return lambda right, left: function(left, right)


for _name in METHODS:
    setattr(ndarray, _name, lift(getattr(np.ndarray, _name)))
for _name in ATTRIBUTES:
    setattr(ndarray, _name, property(operator.attrgetter(f"host.{_name}")))
for _name in ("abs", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(ndarray, f"__{_name}__", lift(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "pow", "and", "or", "lshift", "rshift", "mod"):
    _function = getattr(operator, f"__{_name}__")
    setattr(ndarray, f"__{_name}__", lift(_function))
    setattr(ndarray, f"__r{_name}__", lift(_reflect(_function)))
    setattr(ndarray, f"__i{_name}__", lift(getattr(operator, f"__i{_name}__")))
for _convert in (bool, int, float, format, str):
    setattr(ndarray, f"__{_convert.__name__}__", _download(_convert))
