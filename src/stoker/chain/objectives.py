"""`objective` and `loss`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from stoker.chain.denominator import Denominator, forward_backward
from stoker.chain.numerator import Numerator
from stoker.chain.tensors import empty
from stoker.formats.kaldi.egs.supervision import Supervision

_LARGEST_OUTPUT = 1e6  # Far beyond any trained network's, and small enough to be squared and added up.
_WITHOUT_PATH = -10.0  # What Kaldi counts for each frame when it fails.


def objective(
    outputs: Tensor, supervision: Supervision, denominator: Denominator, *, leaky_hmm: float = 1e-5
) -> Tensor:
    """Return each eg's log probability under its own graph less that under `denominator`, times its weight.

    `outputs` is (egs, frames, pdfs), and is not normalized. The result is (egs,), in float32 or float64.
    The gradient at each frame is scaled by its derivative weight. Kaldi prints the sum of the result,
    divided by that of `supervision.weights * supervision.frames`.
    """
    outputs = _prepared("outputs", outputs, supervision)
    values, _ = _compare(outputs, supervision, denominator, leaky_hmm, keep_posteriors=False)
    return values * torch.as_tensor(supervision.weights).to(values)


def loss(
    outputs: Tensor,
    supervision: Supervision,
    denominator: Denominator,
    *,
    xent_outputs: Tensor | None = None,
    xent_regularize: float = 0.1,
    l2_regularize: float = 0,
    leaky_hmm: float = 1e-5,
    weights: Any = None,
) -> Tensor:
    """Return what Kaldi's chain training minimizes, for each frame of the batch, as a scalar.

    That is `-objective`, plus `l2_regularize / 2` times the squares of `outputs`, plus `xent_regularize`
    times the cross-entropy of a second head, `xent_outputs`, against the numerator's posteriors. The head
    may end in a log softmax or not. `weights`, such as `batch.weights`, scale each eg further.
    """
    if not (0 <= xent_regularize < math.inf and 0 <= l2_regularize < math.inf):
        raise ValueError(f"{xent_regularize=} and {l2_regularize=} must be 0 or more")
    outputs = _prepared("outputs", outputs, supervision)
    values, posteriors = _compare(
        outputs, supervision, denominator, leaky_hmm, keep_posteriors=xent_outputs is not None
    )
    if l2_regularize:
        values = values - l2_regularize / 2 * outputs.square().sum((1, 2))
    if xent_outputs is not None and posteriors is not None:
        logs = _prepared("xent_outputs", xent_outputs, supervision).log_softmax(2)
        values = values + xent_regularize * (logs * posteriors).sum((1, 2))
    if weights is not None:
        values = values * torch.as_tensor(weights).to(values).reshape(len(values))
    frames = max(outputs.shape[0] * outputs.shape[1], 1)
    return -(values * torch.as_tensor(supervision.weights).to(values)).sum() / frames


def _prepared(name: str, outputs: Tensor, supervision: Supervision) -> Tensor:
    """Return the outputs checked, finite and in full precision, with the derivative weights on their way back."""
    if not isinstance(supervision, Supervision):
        raise TypeError(f"expected chain supervision, such as batch['output'].data; got {supervision!r:.60}")
    if not (isinstance(outputs, Tensor) and outputs.is_floating_point()):
        raise TypeError(f"{name} must be a PyTorch tensor of floats; got {outputs!r:.60}")
    sizes = zip(supervision.frames.tolist(), supervision.label_dims.tolist(), strict=True)
    shapes = sorted({(len(supervision.frames), *size) for size in sizes})
    outputs = outputs.to(torch.promote_types(outputs.dtype, torch.float32))
    if not shapes and outputs.ndim == 3 and not len(outputs):  # All the egs of a batch may have been skipped.
        return outputs
    if shapes != [tuple(outputs.shape)]:
        raise ValueError(
            f"{name} has the shape {tuple(outputs.shape)}, but the egs need (egs, frames, pdfs) = "
            f"{' and '.join(map(str, shapes))}. Output frame i belongs to input row left_contexts + "
            "i * subsampling, and each language has its own pdfs."
        )
    weights = torch.as_tensor(supervision.deriv_weights).to(outputs)
    prepared: Tensor = _Limited.apply(outputs, weights)  # type: ignore[no-untyped-call]
    return prepared


def _compare(
    outputs: Tensor,
    supervision: Supervision,
    denominator: Denominator,
    leaky_hmm: float,
    *,
    keep_posteriors: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return each eg's unweighted objective and, if they are to be kept, the numerator's posteriors."""
    if not 0 <= leaky_hmm < 1:
        raise ValueError(f"{leaky_hmm=} must be at least 0 and below 1")
    if not isinstance(denominator, Denominator):
        raise TypeError(f"expected one Denominator, that of the batch's language; got {denominator!r:.60}")
    scores = outputs.detach()
    if not len(scores):
        return outputs.sum((1, 2)), scores
    numerator = Numerator(supervision, scores)
    if denominator.pdfs > scores.shape[2] or (numerator.pdfs >= denominator.pdfs).any():
        raise ValueError(
            f"{denominator.path} has {denominator.pdfs} pdfs, but the egs have {scores.shape[2]}. It is for "
            "another tree or language."
        )
    gradient = empty(scores.shape, scores).zero_() if outputs.requires_grad or keep_posteriors else None
    values = numerator.forward_backward(gradient)
    posteriors = (
        empty(scores.shape, scores).copy_(gradient) if gradient is not None and keep_posteriors else None
    )
    lost = values == -math.inf
    values -= forward_backward(denominator, scores, leaky_hmm, gradient if outputs.requires_grad else None)
    values.masked_fill_(lost, _WITHOUT_PATH * scores.shape[1])
    if outputs.requires_grad:
        values = _WithGradient.apply(outputs, values, gradient)  # type: ignore[no-untyped-call]
    return torch.where(lost, values.detach(), values), posteriors


class _Limited(torch.autograd.Function):
    """Clamps the outputs, but passes on their whole gradient, times the weight of each frame."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(weights)
        return torch.clamp(outputs, -_LARGEST_OUTPUT, _LARGEST_OUTPUT, out=empty(outputs.shape, outputs))

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None]:
        return incoming * context.saved_tensors[0][:, :, None], None


class _WithGradient(torch.autograd.Function):
    """Gives each eg's value the gradient that was worked out with it."""

    @staticmethod
    def forward(context: Any, outputs: Tensor, values: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return values.clone()

    @staticmethod
    @once_differentiable
    def backward(context: Any, incoming: Tensor) -> tuple[Tensor, None, None]:
        return incoming[:, None, None] * context.saved_tensors[0], None, None
