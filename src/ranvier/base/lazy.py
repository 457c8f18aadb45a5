"""Attributes that are worked out when they are first read."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
Subject = TypeVar("Subject")
T = TypeVar("T")


class lazy(Generic[T]):
    """As `functools.cached_property`, which in Python 3.11 takes a lock that costs more than most answers do."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = instance.__dict__[self._name] = self._compute(instance)
        return value


def remembered(
    question: Callable[Concatenate[Subject, P], T], answers_of: Callable[[Subject], dict[Hashable, Any]]
) -> Callable[Concatenate[Subject, P], T]:
    """Keeps answers with their subject, where a module's cache would keep that alive. Nobody may change them."""

    @wraps(question)
    def asked(subject: Subject, /, *arguments: P.args, **named: P.kwargs) -> T:
        answers, key = answers_of(subject), (question, arguments, *named.items())
        if key not in answers:
            answers[key] = question(subject, *arguments, **named)
        answer: T = answers[key]
        return answer

    return asked
