"""Errors that scripts written for PyTorch or the vendor's packages catch as built-in ones."""

from ranvier.errors import InputError, UnsupportedError


class InputValueError(InputError, ValueError):
    pass


class UnsupportedAttributeError(UnsupportedError, AttributeError):
    pass


class UnsupportedRuntimeError(UnsupportedError, RuntimeError):
    pass


class InputRuntimeError(InputError, RuntimeError):
    pass


class InputTypeError(InputError, TypeError):
    pass
