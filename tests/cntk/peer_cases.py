"""Further cases for the conformance runner, which compares them with CNTK 2.7. They run on Python 3.6 too."""

import base64
import random

import kit
import numpy as np
import scipy.sparse
from kit import Pull, case, corpus, ctf, ctf_text, features, in_order, labels, lengths, refused, speech, write

SIZES = [3, 1, 5, 2, 4, 7]


def text(io, tmp, sizes=SIZES, field="x", **options):
    return ctf(io, write(tmp / (field + ".ctf"), ctf_text(field, 2, sizes, **options)), **{field: 2})


def chunks(io, sizes, defining=None):
    class Chunks(io.UserDeserializer):
        def stream_infos(self):
            return [
                io.StreamInformation("x", 0, "dense", np.float32, (2, 3), defining == "x"),
                io.StreamInformation("y", 1, "sparse", np.float32, (5,), defining == "y"),
            ]

        def num_chunks(self):
            return len(sizes)

        def get_chunk(self, chunk_id):
            x = [kit.numbers(chunk_id * 99 + i, n, 2, 3) for i, n in enumerate(sizes[chunk_id])]
            y = [scipy.sparse.csr_matrix(kit.numbers(n, 1 + n % 3, 5)) for n in sizes[chunk_id]]
            return {"x": x, "y": y}

    return Chunks()


def drawn(seed):
    """Return a case with random lengths, mode, limit, size and partition."""

    def build(io, xforms, tmp):
        rng = random.Random(seed)
        sizes = lengths(seed, rng.choice([1, 2, 7, 23]), rng.choice([1, 4, 12]))
        mode, workers = ("text", "speech", "frames", "truncated")[seed % 4], rng.choice([1, 1, 2, 3])
        limit = rng.choice([{"max_sweeps": rng.randint(3, 5)}, {"max_samples": rng.randint(40, 150)}])
        size = rng.choice([3, 8, 20, 75])
        corpus(tmp, sizes)
        if mode == "frames":
            limit["frame_mode"] = True
        if mode == "truncated":
            limit["truncation_length"] = rng.randint(1, 6)
            size = limit["truncation_length"] * (workers + rng.randrange(4)) + rng.randrange(2)
        source = in_order(io, text(io, tmp, sizes) if mode == "text" else speech(io, tmp), **limit)
        return Pull(source, size, partition=(workers, rng.randrange(workers)))

    build.__name__ = f"drawn_{seed}"
    return build


for seed in range(32):
    case(drawn(seed))


@case
def size_below_the_number_of_workers(io, xforms, tmp):
    return Pull(in_order(io, text(io, tmp), max_sweeps=2), 2, partition=(4, 3))


@case
def full_data_sweep(io, xforms, tmp):
    return Pull(in_order(io, text(io, tmp), max_samples=io.FULL_DATA_SWEEP), 6)


@case
def both_windows_zero(io, xforms, tmp):
    return Pull(io.MinibatchSource(text(io, tmp), max_sweeps=1, randomization_window_in_chunks=0), 6)


@case
def position_inside_a_sequence(io, xforms, tmp):
    source = in_order(io, text(io, tmp), max_sweeps=2)

    def script():
        yield source.next_minibatch(4)
        for position in (5, 22, 0, 30):
            source.current_position = {"minibatchSourcePosition": position}
            yield source.next_minibatch(9)

    return Pull(source, script=script)


@case
def secondary_defines_the_size(io, xforms, tmp):
    path = write(tmp / "y.ctf", ctf_text("y", 2, [1, 4, 1, 1, 2, 1]))
    second = io.CTFDeserializer(path, io.StreamDefs(y=io.StreamDef("y", 2, defines_mb_size=True)))
    return Pull(in_order(io, [text(io, tmp), second]), 4)


@case
def numeric_keys_with_zeros(io, xforms, tmp):
    first, second = (
        text(io, tmp, [1, 2, 3], ids=["007", "0", "10"]),
        text(io, tmp, [2, 1, 1], "y", ids=[10, "00", 7]),
    )
    return Pull(in_order(io, [first, second]), 4)


@case
def secondary_has_a_key_twice(io, xforms, tmp):
    second = text(io, tmp, [2, 1, 3], "y", ids=[1, 0, 1])
    return Pull(in_order(io, [text(io, tmp, [1, 2]), second]), 9)


def numbered_speech(io, tmp, sizes):
    write(tmp / "a.htk", kit.htk_bytes(kit.numbers(0, sum(sizes), 3)))
    return features(io, write(tmp / "a.scp", kit.scp_text(range(len(sizes)), sizes, "a.htk")), 3)


@case
def text_beside_speech(io, xforms, tmp):
    return Pull(
        in_order(io, [numbered_speech(io, tmp, [4, 2, 3]), text(io, tmp, [1, 5, 2], ids=[2, 0, 1])]), 8
    )


@case
def one_sample_beside_frames(io, xforms, tmp):
    parts = [numbered_speech(io, tmp, [4, 2, 3]), text(io, tmp, [1, 1, 1], ids=[2, 0, 1])]
    return Pull(in_order(io, parts, frame_mode=True), 4)


@case
def text_in_frame_mode(io, xforms, tmp):
    return Pull(in_order(io, text(io, tmp, [1] * 7), frame_mode=True, max_sweeps=2), 3)


@case
def text_truncated(io, xforms, tmp):
    return Pull(in_order(io, text(io, tmp), truncation_length=3, max_sweeps=2), 7)


@case
def single_samples_truncated(io, xforms, tmp):
    return Pull(in_order(io, text(io, tmp, [1] * 11), truncation_length=3), 6)


@case
def broadcast_frames(io, xforms, tmp):
    corpus(tmp, [4, 7, 2])
    write(tmp / "i.htk", kit.htk_bytes(kit.numbers(5, 3, 2)))
    scp = write(tmp / "i.scp", kit.scp_text(["u2", "u0", "u1"], [1, 1, 1], "i.htk"))
    parts = [*speech(io, tmp), features(io, scp, 2, "speaker", broadcast=True)]
    return Pull(in_order(io, parts, frame_mode=True), 5)


@case
def two_streams_in_one_htk_deserializer(io, xforms, tmp):
    corpus(tmp, SIZES)
    other = write(tmp / "b.scp", kit.scp_text(["u4", "u1", "u0"], [2, 6, 3], "a.htk"))
    streams = io.StreamDefs(b=io.StreamDef(shape=9, scp=other), a=io.StreamDef(shape=3, scp="./a.scp"))
    return Pull(in_order(io, io.HTKFeatureDeserializer(streams)), 7)


def with_gap(io, tmp, **options):
    corpus(tmp, [3, 4, 5, 2, 4, 7])
    mlf = kit.mlf_text(["u0", "u2", "u3", "u4", "u5"], [3, 5, 2, 4, 7], 7) + '"u1"\n0 1 s0\n2 4 s1\n.\n'
    write(tmp / "a.mlf", mlf)
    return in_order(io, speech(io, tmp), **options)


@case
def invalid_utterance_keeps_its_place(io, xforms, tmp):
    return Pull(with_gap(io, tmp, max_errors=1), 9)


@case
def invalid_utterance_in_frame_mode(io, xforms, tmp):
    return Pull(with_gap(io, tmp, max_errors=9, frame_mode=True), 5)


@case
def invalid_utterance_truncated(io, xforms, tmp):
    return Pull(with_gap(io, tmp, max_errors=1, truncation_length=3), 6)


@case
def unreadable_base64_image(io, xforms, tmp):
    cells = [kit.png_base64(kit.picture(i, 4, 4)) for i in range(5)]
    cells[1] = base64.b64encode(b"no image at all").decode()
    path = write(tmp / "map.txt", "".join(f"{i}\t{cell}\n" for i, cell in enumerate(cells)))
    deserializer = kit.images(io, path, [xforms.scale(4, 4, 3)], kind="Base64ImageDeserializer")
    return Pull(in_order(io, deserializer, max_errors=1), 3)


@case
def binary_beside_text(io, xforms, tmp):
    path = write(tmp / "a.cbf", kit.cbf_bytes([("b", False, [kit.numbers(n, n, 2) for n in SIZES])], 4))
    return Pull(in_order(io, [io.CBFDeserializer(path), text(io, tmp, [6, 1, 1], ids=[1, 5, 2])]), 8)


@case
def user_sequences(io, xforms, tmp):
    return Pull(in_order(io, chunks(io, [[3, 1, 4], [2], [5, 2, 4]]), max_sweeps=2), [10, 13])


@case
def user_defines_the_size(io, xforms, tmp):
    return Pull(in_order(io, chunks(io, [[3, 1, 4], [2], [5, 2, 4]], "y"), max_samples=25), 6)


@case
def user_partition(io, xforms, tmp):
    return Pull(
        in_order(io, chunks(io, [[3, 3, 3], [3, 3], [3, 3, 3, 3]]), max_sweeps=2), 20, partition=(2, 0)
    )


@case
def user_shuffled(io, xforms, tmp):
    deserializer = chunks(io, [lengths(i, 5, 4) for i in range(7)])
    return Pull(
        io.MinibatchSource(deserializer, max_sweeps=2, randomization_window_in_chunks=2), 1000, sweeps=2
    )


@case
def from_data_of_numbers(io, xforms, tmp):
    return Pull(io.MinibatchSourceFromData({"x": kit.numbers(0, 7, 1)}, max_samples=16), [3, 5])


@refused
def long_sequence_in_frame_mode(io, xforms, tmp):
    return Pull(in_order(io, text(io, tmp), frame_mode=True), 4)


@refused
def unequal_lengths_truncated(io, xforms, tmp):
    return Pull(in_order(io, [text(io, tmp, [2, 3]), text(io, tmp, [2, 4], "y")], truncation_length=2), 4)


@refused
def no_common_key(io, xforms, tmp):
    return Pull(in_order(io, [text(io, tmp, [1]), text(io, tmp, [1], "y", ids=[5])]), 4)


@refused
def invalid_utterance(io, xforms, tmp):
    return Pull(with_gap(io, tmp), 9)


@refused
def phone_boundaries_in_frame_mode(io, xforms, tmp):
    corpus(tmp, SIZES)
    parts = [features(io, "./a.scp", 3), labels(io, "a.mlf", "a.states", 7, phoneBoundaries=True)]
    return Pull(in_order(io, parts, frame_mode=True), 4)


@refused
def images_of_two_shapes(io, xforms, tmp):
    deserializer = kit.images(io, kit.image_map(tmp, [(4, 4), (5, 4)]), [xforms.crop()])
    return Pull(in_order(io, deserializer), 1)
