"""Users' own sources and transforms, named by a `type` in a config."""

import inspect
from collections.abc import Mapping
from typing import Any

from stoker.cntk.members import BundleMember, inputs_of, renamed
from stoker.cntk.options import OptionBlock
from stoker.source.base import Source
from stoker.source.transform import Transform

Types = Mapping[str, Any]


def _made(given: Any, options: OptionBlock) -> Any:
    """Return what a value of `types` stands for. A callable that takes one argument gets the options."""
    options.check_syntax()
    if isinstance(given, Source | Transform) or not callable(given):
        return given
    try:
        inspect.signature(given).bind(options)
    except TypeError:
        return given() if isinstance(given, type) else given
    return given(options)


def custom_source(given: Any, options: OptionBlock) -> BundleMember:
    source = _made(given, options)
    if not isinstance(source, Source):
        raise TypeError(
            f"types[{options.text('type')!r}] must be or return a stoker.Source, not {source!r:.60}"
        )
    inputs = inputs_of(options, needed=False) if options.owns("input") else {}
    own = list(source.streams)
    lone = own[0] if len(own) == len(inputs) == 1 else None
    names = {name: stream.text("alias", lone or name) for name, stream in inputs.items()}
    for name, alias in names.items():
        if alias not in own:
            raise inputs[name].error(f"{options.text('type')} has no stream {alias!r}; it has {own}")
    classes = {
        name: (stream.integer("labelDim", least=1),)
        for name, stream in inputs.items()
        if stream.owns("labelDim")
    }
    inputs = inputs or {name: OptionBlock({}, name, options) for name in own}
    return BundleMember(renamed(source, names) if names else source, inputs, splits=True, shapes=classes)


def custom_transform(given: Any, options: OptionBlock) -> list[Any]:
    made = _made(given, options)
    return list(made) if isinstance(made, list | tuple) else [made]
