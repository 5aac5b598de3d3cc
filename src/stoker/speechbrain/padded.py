"""`PaddedBatch`: a list of dicts as padded and stacked tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from stoker.core.extras import needs_extra

if TYPE_CHECKING:
    from torch import Tensor


class PaddedData(NamedTuple):
    """`data` is (batch, longest, ...). `lengths` is float32 and relative: 1 for the longest example."""

    data: "Tensor"
    lengths: "Tensor"


def batch_pad_right(tensors: Sequence[Any], mode: str = "constant", value: float = 0) -> PaddedData:
    """Return a copy of the tensors, padded at the end of their first axis. `mode` is as in PyTorch."""
    with needs_extra("torch"):
        import torch

    tensors = [torch.as_tensor(tensor) for tensor in tensors]
    shapes = sorted({tuple(tensor.shape) for tensor in tensors})
    if len({len(shape) for shape in shapes}) != 1:
        raise IndexError(f"expected tensors with one number of axes, but their shapes are {shapes}")
    if len({shape[1:] for shape in shapes}) != 1:
        raise OSError(f"only the first axis may differ, so put time first; the shapes are {shapes}")
    longest, *frame = shapes[-1]
    dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
    data = tensors[0].new_empty((len(tensors), longest, *frame), dtype=dtype)
    lengths = [tensor.shape[0] for tensor in tensors]
    for row, (tensor, length) in enumerate(zip(tensors, lengths, strict=True)):
        if length == longest:
            data[row] = tensor
        elif mode == "constant":
            data[row, :length], data[row, length:] = tensor, value
        else:  # These modes pad only the last axis of (channels, time).
            padded = torch.nn.functional.pad(tensor.reshape(length, -1).T, (0, longest - length), mode)
            data[row] = padded.T.reshape(longest, *frame)
    return PaddedData(data, torch.tensor([n / max(longest, 1) for n in lengths], dtype=torch.float32))


class PaddedBatch:
    """The fields of `examples`, each as `batch.name` and `batch["name"]`. The first example fixes the fields.

    Tensors, or the fields in `padded_keys`, become `PaddedData`; `exact_lengths[name]` has their lengths as
    int64. Numbers are stacked, and the rest stay lists. `len` counts examples, while iterating gives the
    fields.

    >>> import numpy as np
    >>> batch = PaddedBatch([{"id": "a", "x": np.ones(1)}, {"id": "b", "x": np.ones(4)}])
    >>> batch.id, batch.x.lengths, batch.exact_lengths["x"]
    (['a', 'b'], tensor([0.2500, 1.0000]), tensor([1, 4]))
    """

    def __init__(
        self,
        examples: Sequence[Mapping[str, Any]],
        padded_keys: Collection[str] | None = None,
        device_prep_keys: Collection[str] | None = None,
        padding_func: Callable[..., tuple[Any, Any]] = batch_pad_right,
        padding_kwargs: Mapping[str, Any] | None = None,
        per_key_padding_kwargs: Mapping[str, Mapping[str, Any]] | None = None,
        apply_default_convert: bool = True,
        nonpadded_stack: bool = True,
    ) -> None:
        with needs_extra("torch"):
            import torch
            from torch.utils.data import default_convert

        if not len(examples):
            raise ValueError("a batch needs at least one example")
        fields: dict[str, Any] = {}
        self.exact_lengths: dict[str, Tensor] = {}
        self._size, self._moving = len(examples), []
        for key in examples[0]:
            values: Any = [example[key] for example in examples]
            if apply_default_convert:
                values = default_convert(values)  # type: ignore[no-untyped-call]
            wanted = torch.is_tensor(values[0]) if padded_keys is None else key in padded_keys
            scalars = all(isinstance(v, int | float) or getattr(v, "ndim", None) == 0 for v in values)
            if wanted and not (scalars and padding_func is batch_pad_right):
                options = (per_key_padding_kwargs or {}).get(key, padding_kwargs or {})
                fields[key] = PaddedData(*padding_func(values, **options))
                if not scalars:
                    self.exact_lengths[key] = torch.tensor([len(value) for value in values])
            else:
                fields[key] = _stacked(values) if nonpadded_stack else values
            if torch.is_tensor(fields[key][0]) if device_prep_keys is None else key in device_prep_keys:
                self._moving.append(key)
        self._fields = fields

    @property
    def batchsize(self) -> int:
        return self._size

    def at_position(self, pos: int) -> Any:
        """Return a field by its number."""
        return list(self)[pos]

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Move the tensors as `Tensor.to` does, in place. A dtype applies to floating-point data only."""
        non_blocking = kwargs.get("non_blocking", any(argument is True for argument in args))
        placing = {name: value for name, value in kwargs.items() if name != "memory_format"}

        def move(tensor: "Tensor") -> "Tensor":
            device = tensor.new_empty(0, dtype=bool).to(*args, **placing).device  # type: ignore[call-overload]
            return tensor.to(device, non_blocking=non_blocking)

        return self._apply(lambda x: x.to(*args, **kwargs) if x.is_floating_point() else move(x), move)

    def pin_memory(self) -> Self:
        """Put the tensors in pinned memory, in place."""
        return self._apply(lambda data: data.pin_memory(), lambda lengths: lengths.pin_memory())

    def _apply(self, to_data: Callable[[Any], Any], to_lengths: Callable[[Any], Any]) -> Self:
        import torch

        def apply(value: Any, function: Callable[[Any], Any] = to_data) -> Any:
            if isinstance(value, PaddedData):
                return PaddedData(apply(value.data), apply(value.lengths, to_lengths))
            if isinstance(value, Mapping):
                return {key: apply(item, function) for key, item in value.items()}
            if isinstance(value, list | tuple):
                items = [apply(item, function) for item in value]
                return type(value)(*items) if hasattr(value, "_fields") else items
            return function(value) if torch.is_tensor(value) else value

        for key in self._moving:
            self._fields[key] = apply(self._fields[key])
            if key in self.exact_lengths:
                self.exact_lengths[key] = to_lengths(self.exact_lengths[key])
        return self

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fields.values())

    def __contains__(self, key: object) -> bool:
        return key in self._fields

    def __getitem__(self, key: str) -> Any:
        if key not in self._fields:
            raise KeyError(f"no field {key!r}; the batch has {list(self._fields)}")
        return self._fields[key]

    def __getattr__(self, name: str) -> Any:
        fields = vars(self).get("_fields", {})  # There are none yet while a batch is unpickled.
        if name not in fields:
            raise AttributeError(f"no field {name!r}; the batch has {list(fields)}")
        return fields[name]

    def __setattr__(self, name: str, value: Any) -> None:
        fields = vars(self).get("_fields", {})
        (fields if name in fields else vars(self))[name] = value

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _fields=dict(self._fields), exact_lengths=dict(self.exact_lengths))
        return twin

    def __repr__(self) -> str:
        return f"<PaddedBatch of {self._size} examples with the fields {list(self._fields)}>"


def _stacked(values: list[Any]) -> Any:
    """Return numbers, or arrays of one shape, as one tensor, and anything else as the list that it is."""
    import torch

    try:
        if hasattr(values[0], "__array__"):
            values = [torch.as_tensor(value) for value in values]
            return torch.stack(values)
        if isinstance(values[0], int | float):
            return torch.tensor(values, dtype=torch.float64 if isinstance(values[0], float) else None)
    except (RuntimeError, TypeError, ValueError, OverflowError):  # They are ragged, or not all numbers.
        pass
    return values
