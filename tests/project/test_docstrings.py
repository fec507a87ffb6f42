"""Every public class, function, method and property has a docstring, for editors and for `make docs`."""

import inspect
from functools import cached_property

from support.surface import public_modules


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("repertory.")


def has_docstring(thing):
    """A dataclass with none is given its signature, and a class would inherit its base's."""
    if inspect.isclass(thing):
        return bool(thing.__doc__) and not thing.__doc__.startswith(f"{thing.__name__}(")
    return bool(inspect.getdoc(thing))


def members_of(owner):
    for name, member in inspect.getmembers(owner):
        function = member.func if isinstance(member, cached_property) else getattr(member, "fget", member)
        if not name.startswith("_") and inspect.isroutine(function) and is_ours(function):
            yield f"{owner.__name__}.{name}", member


def test_everything_public_has_a_docstring():
    exported = {name: getattr(module, name) for module in public_modules() for name in module.__all__}
    public = {name: each for name, each in exported.items() if inspect.isclass(each) or inspect.isfunction(each)}
    public |= {name: member for each in public.values() if inspect.isclass(each) for name, member in members_of(each)}
    assert len(public) > 200
    assert [name for name, each in public.items() if not has_docstring(each)] == []
