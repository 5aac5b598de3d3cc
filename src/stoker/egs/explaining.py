"""What `stoker inspect` says about egs: facts for scripts, and the same in words."""

import itertools
import math
from collections import Counter
from collections.abc import Generator
from contextlib import closing
from typing import Any

import numpy as np

from stoker.core.errors import FormatError, StokerError
from stoker.egs.examples import ChainOutput, Compressed, Example, Io, unpack
from stoker.formats.kaldi.egs.folders import EgsTables, find_tables
from stoker.formats.kaldi.egs.outline import Eg, Outline
from stoker.formats.kaldi.egs.parse import EgParser
from stoker.formats.kaldi.reading import TableReader, read_script
from stoker.formats.kaldi.specifiers import decode_name, encode_name

Facts = dict[str, Any]

_MOST_COUNTED, _MOST_LISTED = 200_000, 8
_LEAST_POOLED = 32  # Fewer frames after a single target may be its right context.


def _egs_in(tables: EgsTables, wanted: bytes | None, allow_commands: bool) -> Generator[tuple[bytes, Eg]]:
    """Yield the egs, or those with the `wanted` key."""
    for table in tables.specifiers():
        with TableReader(table, EgParser(), allow_commands=allow_commands) as egs:
            if table.kind == "ark":
                yield from ((key, eg) for key, eg in egs if wanted in (None, key))
            else:
                for line, key, place in read_script(table.name):
                    if wanted in (None, key) and (eg := egs.read_entry(line, key, place)):
                        yield key, eg


def _sizes(outline: Outline) -> tuple[tuple[str, int], ...]:
    return tuple((member.name, member.indexes.rows) for member in outline.members)


def survey(
    path: str, key: str | None = None, *, subset: str | None = None, allow_commands: bool = False
) -> tuple[Facts, Example]:
    """Return the facts about egs, and the one that they explain: that of `key`, or else the first."""
    wanted = None if key is None else encode_name(key)
    with closing(_egs_in(find_tables(path, subset), wanted, allow_commands)) as egs:
        if (first := next(egs, None)) is None:
            raise StokerError(
                f"{path} has no egs" if key is None else f"{path} has no eg with the key {key!r}"
            )
        try:
            example = unpack(*first)
        except FormatError as error:
            raise FormatError(error.problem, file=path, key=decode_name(first[0])) from None
        facts: Facts = {"kind": first[1][0].kind}
        if key is None:
            counted = itertools.chain([first], itertools.islice(egs, _MOST_COUNTED - 1))
            shapes = Counter(_sizes(outline) for _, (outline, _) in counted)
            facts["egs"], facts["all_counted"] = shapes.total(), next(egs, None) is None
            facts["shapes"] = [{"egs": count, "rows": dict(sizes)} for sizes, count in shapes.most_common()]
    return facts | {"example": _example_facts(example)}, example


def is_target(io: Io) -> bool:
    return io.name.startswith("output")


def features_and_output(example: Example) -> tuple[Io, Io | ChainOutput | None]:
    """Return the features of an eg and its first output."""
    features = next((io for io in example.ios if io.name == "input"), example.ios[0])
    outputs: list[Io | ChainOutput] = [*example.outputs, *filter(is_target, example.ios)]
    return features, outputs[0] if outputs else None


def labels_whole_chunk(example: Example) -> bool:
    """Tell an x-vector eg: a long chunk with one label, which stands at its first frame."""
    features, output = features_and_output(example)
    if not isinstance(output, Io):
        return False
    given, wanted = _time_facts(features), _time_facts(output)
    return bool(
        wanted["frames"] == 1 and given["frames"] >= _LEAST_POOLED and given["first_t"] == wanted["first_t"]
    )


def _time_facts(member: Io | ChainOutput) -> Facts:
    times = np.unique(member.indexes[:, 1]).tolist()
    step = times[1] - times[0] if len(times) > 1 else 1
    first, last = (times[0], times[-1]) if times else (None, None)
    return {"name": member.name, "frames": len(times), "first_t": first, "last_t": last, "step": step}


def _io_facts(io: Io) -> Facts:
    if isinstance(io.matrix, Compressed):
        form = f"compressed ({io.matrix.form})"
    else:
        form = "float32" if isinstance(io.matrix, np.ndarray) else "sparse"
    rows, columns = io.matrix.shape
    return _time_facts(io) | {
        "rows": rows,
        "label_dim" if is_target(io) else "columns": columns,
        "stored": form,
    }


def _number(value: float) -> float | None:
    """Return a float32 without the noise of its widening, or `None` for what JSON cannot hold."""
    return float(f"{value:.7g}") if math.isfinite(value) else None


def _output_facts(output: ChainOutput) -> Facts:
    unconstrained = "end-to-end" if output.alignment_pdfs is None else "unconstrained"
    weights = np.ones(1) if output.deriv_weights is None else output.deriv_weights
    return _time_facts(output) | {
        "label_dim": output.label_dim,
        "supervision": unconstrained if output.end_to_end else "constrained",
        "graphs": len(output.graphs),
        "states": sum(len(graph.final_costs) for graph in output.graphs),
        "arcs": sum(len(graph.labels) for graph in output.graphs),
        "epsilon_arcs": sum(int(np.count_nonzero(graph.labels == 0)) for graph in output.graphs),
        "weight": _number(output.weight),
        "least_deriv_weight": _number(weights.min()),
        "greatest_deriv_weight": _number(weights.max()),
    }


def _example_facts(example: Example) -> Facts:
    features, output = features_and_output(example)
    facts = {
        "key": example.key,
        "sequences": len(np.unique(features.indexes[:, 0])),
        "inputs": [_io_facts(io) for io in example.ios if not is_target(io)],
        "outputs": [*map(_output_facts, example.outputs), *map(_io_facts, filter(is_target, example.ios))],
    }
    if output is None or not (len(output.indexes) and len(features.indexes)):
        return facts
    given, wanted = _time_facts(features), _time_facts(output)
    if isinstance(output, Io) and labels_whole_chunk(example):
        return facts | {"input_frames": given["frames"], "x_vector_labels": output.dense().argmax(1).tolist()}
    return facts | {
        "input_frames": given["last_t"] - given["first_t"] + 1,
        "output_frames": wanted["frames"],
        "subsampling": wanted["step"],
        "left_context": wanted["first_t"] - given["first_t"],
        "right_context": given["last_t"] - wanted["last_t"] - (wanted["step"] - 1),
    }


def _times(member: Facts) -> str:
    if member["frames"] < 2:
        return f"t = {member['first_t']}" if member["frames"] else "no frames"
    steps = f" in steps of {member['step']}" if member["step"] != 1 else ""
    return f"t = {member['first_t']}..{member['last_t']}{steps}"


def _output_words(output: Facts) -> list[str]:
    lines = [f"{output['frames']:,} frames, {_times(output)}; label dimension {output['label_dim']:,}"]
    if "supervision" not in output:
        return [f"{lines[0]}, {output['stored']}"]
    graphs = "graph of" if output["graphs"] == 1 else f"graphs ({output['graphs']}), in all"
    free = output["epsilon_arcs"]
    epsilons = f", {free} of them epsilons: not normalized" if free else ""
    least, greatest = output["least_deriv_weight"], output["greatest_deriv_weight"]
    derivs = f"all {least}" if least == greatest else f"from {least} to {greatest}"
    return [
        *lines,
        f"{output['supervision']} {graphs} {output['states']:,} states and {output['arcs']:,} arcs{epsilons}",
        f"weight {output['weight']}; derivative weights {derivs}",
    ]


def _archive_words(facts: Facts) -> list[str]:
    shapes = facts["shapes"]
    count = f"{'' if facts['all_counted'] else 'The first '}{facts['egs']:,} {facts['kind']} egs"
    lines = [f"{count}, of {len(shapes):,} size{'s' if len(shapes) > 1 else ''}:"]
    for shape in shapes[:_MOST_LISTED]:
        rows = ", ".join(f"{rows:,} {name}" for name, rows in shape["rows"].items())
        lines.append(f"  {shape['egs']:>7,} with rows: {rows}")
    if len(shapes) > _MOST_LISTED:
        lines.append(f"  and {len(shapes) - _MOST_LISTED:,} rarer sizes")
    return [*lines, ""]


def words(facts: Facts) -> str:
    """Return what `survey` found, for people."""
    eg, lines = facts["example"], _archive_words(facts) if "shapes" in facts else []
    merged = f", a minibatch of {eg['sequences']} sequences" if eg["sequences"] > 1 else ""
    lines.append(f"The {facts['kind']} eg {eg['key']}{merged}:")
    described = [
        (io["name"], [f"{io['rows']:,} x {io['columns']:,}, {_times(io)}, {io['stored']}"])
        for io in eg["inputs"]
    ]
    described += [(output["name"], _output_words(output)) for output in eg["outputs"]]
    width = max(len(name) for name, _ in described)
    for name, texts in described:
        lines += [f"  {'' if i else name:<{width}}  {text}" for i, text in enumerate(texts)]
    if labels := eg.get("x_vector_labels"):
        lines += [
            "",
            f"An x-vector eg: one label, such as a speaker, for a whole chunk of {eg['input_frames']} frames.",
            f"The label{' of the first sequence' if merged else ''} is {labels[0]}. The network pools over time.",
        ]
    if "subsampling" in eg:
        left, right, factor = eg["left_context"], eg["right_context"], eg["subsampling"]
        lines += [
            "",
            f"Left context {left}, right context {right}, subsampling factor {factor}.",
            f"{eg['input_frames']} input rows{' a sequence' if merged else ''} = {eg['output_frames']} x "
            f"{factor} + {left} + {right} (output frames x factor + left + right).",
        ]
    return "\n".join(lines)
