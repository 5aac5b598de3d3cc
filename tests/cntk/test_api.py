"""Results, options and errors of the Python interface."""

import pickle

import numpy as np
import pytest
from scipy.sparse import csr_matrix

from stoker import FormatError, StokerError
from stoker import cntk as io
from stoker.cntk import transforms as xforms
from tests.cntk.making import (
    STATES,
    Chunks,
    drain,
    rows,
    speech,
    stream,
    text,
    values,
    write,
    write_htk,
    write_images,
)


def in_order(deserializers, **options):
    return io.MinibatchSource(deserializers, **{"randomize": False, "max_sweeps": 1} | options)


def ctf(path, content, **streams):
    return io.CTFDeserializer(write(path, content), io.StreamDefs(**streams))


def test_a_kept_minibatch_stays_valid_and_is_padded_with_zeros(tmp_path):
    source = in_order(speech(tmp_path, [3, 1, 2] * 30), max_sweeps=20)
    input_map = {"features": source.streams.x, "labels": source["y"]}
    kept = source.next_minibatch(6, input_map)
    drain(source, 50, input_map=input_map)
    x, y = kept["features"], kept["labels"]
    assert x.asarray()[..., 0].tolist() == [[0, 1, 2], [100, 0, 0], [200, 201, 0]] and len(input_map) == 2
    assert x.mask.tolist() == [[2, 1, 1], [2, 0, 0], [2, 1, 0]] and x.mask.dtype == np.int8
    assert (len(y), y.num_samples, y.shape, y.data.is_sparse) == (3, 6, (3, 3, STATES), True)
    assert y.asarray().sum(-1).tolist() == (x.mask > 0).tolist() and y.asarray().dtype == np.float32
    assert [row.indices.tolist() for row in y.as_sequences()] == [[0, 1, 2], [2], [4, 5]]


def test_sparse_values_add_up_and_single_samples_have_a_time_axis(tmp_path):
    source = in_order(
        ctf(
            tmp_path / "$a$.ctf",
            "|s 2:1 0:4 2:2 |d 1 2 3 4\n|s |d\n",
            s=io.StreamDef("s", 3, True),
            d=io.StreamDef("d", (2, 2)),
        )
    )
    sparse, dense = source.next_minibatch(2).values()
    assert sparse.asarray().tolist() == [[[4, 0, 3]], [[0, 0, 0]]] and sparse.mask.tolist() == [[2], [2]]
    assert np.asarray(dense).shape == dense.shape == (2, 1, 2, 2) and dense.as_sequences()[0].tolist() == [
        [[1, 2], [3, 4]]
    ]


def test_to_torch_gives_class_numbers(tmp_path):
    torch = pytest.importorskip("torch")
    batch = in_order(speech(tmp_path, [3, 1])).next_minibatch(9).to_torch()
    assert batch["y"].data.tolist() == [[0, 1, 2], [2, -100, -100]] and batch["y"].data.dtype == torch.int64
    assert (
        batch["x"].data.shape == (2, 3, 1)
        and batch["x"].lengths.tolist() == [3, 1]
        and batch.ids == ["u0", "u1"]
    )
    batch = in_order(speech(tmp_path, [3, 1]), frame_mode=True).next_minibatch(9).to_torch()
    assert batch["y"].data.tolist() == [0, 1, 2, 2] and batch["x"].data.shape == (4, 1)
    source = in_order(speech(tmp_path, [3, 1]), truncation_length=2)
    assert [m.to_torch().resets.tolist() for m in drain(source, 2)] == [[True], [False, True]]


def test_to_torch_takes_dense_labels_by_name(tmp_path):
    torch = pytest.importorskip("torch")
    streams = {"y": io.StreamDef("y", 3), "bag": io.StreamDef("bag", 4, True)}
    minibatch = in_order(
        ctf(tmp_path / "a.ctf", "|y 0 0 1 |bag 1:2 3:1\n|y 1 0 0 |bag 0:1\n", **streams)
    ).next_minibatch(2)
    batch = minibatch.to_torch(labels="y")
    assert batch["y"].data.tolist() == [2, 0] and batch["bag"].data.layout == torch.sparse_csr
    with pytest.raises(StokerError, match="not one-hot"):
        minibatch.to_torch(labels=["bag"])
    with pytest.raises(ValueError, match="'z'"):
        minibatch.to_torch(labels="z")


@pytest.mark.parametrize(
    "options",
    [
        {"max_samples": 5, "max_sweeps": 1},
        {"frame_mode": True, "truncation_length": 2},
        {"randomization_window_in_chunks": 128, "randomization_window_in_samples": 9},
    ],
)
def test_conflicting_options(tmp_path, options):
    with pytest.raises(RuntimeError):
        io.MinibatchSource(text(tmp_path, [1]), **options)


def test_bad_calls(tmp_path):
    source = io.MinibatchSource(text(tmp_path, [4]), truncation_length=2)
    assert source.is_infinite() and [info.m_name for info in source.stream_infos()] == ["x"]
    for arguments in ([0], [-1], [8, None, None, 2, 2], [4, None, None, 3, 0]):
        with pytest.raises(ValueError):
            source.next_minibatch(*arguments)
    with pytest.raises(RuntimeError, match="no stream 'q'"):
        source["q"]
    assert rows(source.next_minibatch(2)) == [[0, 1]]


def test_bad_bundles(tmp_path):
    for parts, problem in (
        ([text(tmp_path, [1])] * 2, "two streams are called 'x'"),
        ([text(tmp_path, [1], name, defines_mb_size=True) for name in "ab"], "only one stream"),
        ([text(tmp_path, [1]), Chunks([1])], "cannot be combined"),
        (speech(tmp_path, [1], broadcast=True), "cannot be broadcast"),
        ([], "at least one"),
    ):
        with pytest.raises(ValueError, match=problem):
            io.MinibatchSource(parts)


@pytest.mark.parametrize("label_sizes", [[3, 2, 2], [3, 5, 2]])
def test_frames_never_get_another_utterances_labels(tmp_path, label_sizes):
    parts = speech(tmp_path, [3, 4, 2], label_sizes)
    with pytest.raises(FormatError, match=rf"'u1'.*'x' has 4 samples, but 'y' has {label_sizes[1]}"):
        in_order(parts, frame_mode=True)
    minibatches = drain(in_order(parts, frame_mode=True, max_errors=1, max_sweeps=2), 2)
    assert values(minibatches) == [0, 1, 2, 200, 201] * 2
    assert [row.indices[0] for m in minibatches for row in stream(m, "y").as_sequences()] == [
        0,
        1,
        2,
        4,
        5,
    ] * 2
    with pytest.raises(FormatError, match="Truncated mode"):
        in_order(parts, truncation_length=2, max_errors=1)


@pytest.mark.parametrize(
    "options", [{"shape": 2, "context": (1, 1)}, {"shape": 3, "context": (1, 1)}, {"shape": 4}]
)
def test_a_shape_that_does_not_fit_the_frames(tmp_path, options):
    with pytest.raises(RuntimeError, match="have 1 values"):
        in_order(speech(tmp_path, [3], **options))


def test_max_sequence_length_acts_only_when_given(tmp_path, caplog):
    assert values(drain(in_order(speech(tmp_path, [2, 3, 1], max_sequence_length=2)), 9)) == [0, 1, 200]
    assert "left out 1 sequences" in caplog.text and "u1" in caplog.text
    write_htk(tmp_path / "long.htk", np.zeros((70_000, 1)))
    long = io.HTKFeatureDeserializer(
        {"x": io.StreamDef(shape=1, scp=write(tmp_path / "b.scp", ".../long.htk"))}
    )
    assert stream(in_order(long).next_minibatch(1)).num_samples == 70_000


def test_keys_without_a_partner_give_one_warning(tmp_path, caplog):
    parts = [*speech(tmp_path, [1, 2, 3])[::-1], text(tmp_path, [1, 1], "z", ["u2", "u0"])]
    assert values(drain(in_order(parts, max_sweeps=2), 9)) == [0, 200, 201, 202] * 2
    [record] = caplog.records
    assert "1 of the 3" in record.message and "u1" in record.message


def test_max_errors_reaches_the_text_parser(tmp_path):
    bad = ctf(tmp_path / "a.ctf", "0 |x 1\n0 |x oops\n1 |x 3\n", x=io.StreamDef("x", 1))
    with pytest.raises(FormatError, match="line 2"):
        drain(in_order(bad), 9)
    assert (
        values(drain(in_order(bad, max_errors=1), 9))
        == values(drain(in_order(bad | {"maxErrors": 1}), 9))
        == [1, 3]
    )


def test_a_rewritten_file_is_read_on_only_if_its_sequences_are_the_same(tmp_path):
    first, second = (in_order(text(tmp_path, [2, 1])) for _ in range(2))
    assert values(drain(first, 2)) == [0, 1, 100]
    text(tmp_path, [1, 2])
    with pytest.raises(FormatError, match="changed"):
        second.next_minibatch(2)


def test_a_misspelt_item_gets_a_suggestion(tmp_path, caplog):
    in_order(text(tmp_path, [1]) | {"skipSequenceId": True})
    assert "Did you mean 'skipSequenceIds'" in caplog.text


def test_streams_may_be_called_like_the_methods_of_a_dict(tmp_path):
    definitions = io.StreamDefs(values=io.StreamDef("v", 1), items=io.StreamDef("i", 1))
    deserializer = io.CTFDeserializer(
        write(tmp_path / "a.ctf", "|v 1 |i 2"), pickle.loads(pickle.dumps(definitions))
    )
    source = in_order(pickle.loads(pickle.dumps(deserializer)))
    assert source.next_minibatch(1)[source.streams.items].asarray().item() == 2


def images(path, *transforms, **items):
    return io.ImageDeserializer(path, {"x": io.StreamDef("image", transforms=transforms)}) | items


def pixels(source, size=100):
    return stream(source.next_minibatch(size)).asarray()[:, 0]


def test_older_spellings(tmp_path):
    old = io.ImageDeserializer(write_images(tmp_path, [(4, 4)] * 3))
    old.map_features("x", [old.crop(crop_size=2), io.ImageDeserializer.scale(2, 2, 3), old.mean("")])
    old.map_labels("y", 3)
    words = io.CTFDeserializer(write(tmp_path / "a.ctf", "|w 1:1\n" * 3))
    words.map_input("word", 2, "sparse", alias="w")
    minibatch = in_order([old, words]).next_minibatch(3)
    assert [data.shape for data in minibatch.values()] == [(3, 1, 3, 2, 2), (3, 1, 3), (3, 1, 2)]
    assert stream(minibatch).asarray()[0, 0, :, 0, 0].tolist() == [10, 20, 41]
    old.ignore_labels()
    assert list(in_order(old).streams) == ["x"]


def test_one_channel_means_grey(tmp_path):
    path = write_images(tmp_path, [(1, 1)])
    assert pixels(in_order(images(path, xforms.scale(1, 1, 1)))).item() == pytest.approx(21.85, abs=1)
    for channels in (1, 3):
        with pytest.raises(RuntimeError, match="channels"):
            in_order(images(path, xforms.scale(1, 1, channels), grayscale=channels == 3))


def test_ten_views_need_no_further_option(tmp_path):
    views = pixels(in_order(images(write_images(tmp_path, [(3, 3)]), xforms.crop("MultiView10", 1))))
    assert (views[:, 2].ravel() - 30).tolist() == [0, 2, 20, 22, 11] * 2


def test_random_crops_follow_seed_sweep_and_sequence(tmp_path):
    path = write_images(tmp_path, [(9, 9)] * 6)

    def corners(seed, size, **items):
        source = in_order(
            images(path, xforms.crop("randomside", 2) | items), max_sweeps=2, randomization_seed=seed
        )
        return np.concatenate([stream(m).asarray()[:, 0, 2, 0] for m in drain(source, size)]).tolist()

    assert corners(0, 1) == corners(0, 5) != corners(1, 5) and corners(0, 5)[:6] != corners(0, 5)[6:]
    assert {b - a for a, b in corners(0, 5)} == {1, -1} and {
        b - a for a, b in corners(0, 5, hflip=False)
    } == {1}


def test_images_need_no_transforms_but_one_shape(tmp_path):
    source = in_order(images(write_images(tmp_path, [(2, 3), (3, 2)])))
    assert pixels(source, 1).shape == (1, 3, 2, 3)
    with pytest.raises(FormatError, match=r"key '1'.*shape"):
        source.next_minibatch(1)


@pytest.mark.parametrize("options", [{}, {"truncation_length": 2}])
def test_unreadable_images_count_against_max_errors(tmp_path, options):
    deserializer = images(write_images(tmp_path, [(2, 2)] * 5), xforms.scale(2, 2, 3))
    (tmp_path / "1.png").unlink()
    (tmp_path / "3.png").write_bytes(b"no image")
    minibatches = drain(in_order(deserializer, max_errors=2, max_sweeps=2, **options), 2)
    assert [key for m in minibatches for key in m.ids] == ["0", "2", "4"] * 2
    assert all(stream(m).asarray().shape == stream(m).shape for m in minibatches)
    with pytest.raises(FormatError, match=r"3\.png.*max_errors=1"):
        drain(in_order(deserializer, max_errors=1, **options), 2)


def test_an_error_in_a_chunk_loses_nothing():
    user, seen = Chunks([1] * 9), []
    good, user.chunks[2] = user.chunks[2], [np.zeros((1, 4))]
    source = in_order(user)
    with pytest.raises(StokerError, match=r"not \(1, 4\)\nwhile loading chunk 2"):
        while True:
            seen.append(source.next_minibatch(3))
    user.chunks[2] = good
    assert values(seen + drain(source, 3)) == list(range(0, 900, 100))


def test_a_chunk_may_come_from_another_source():
    class Outer(Chunks):
        def get_chunk(self, chunk_id):
            return {"x": np.array(values(drain(in_order(Chunks([1] * 4)), 1)))[:, None]}

    assert values(drain(in_order(Outer([1] * 6)), 3)) == [0, 100, 200, 300] * 2


def test_empty_chunks_are_passed_over():
    user = Chunks([1] * 4, per_chunk=1)
    user.chunks[1] = user.chunks[3] = []
    assert values(drain(in_order(user, max_sweeps=2), 3)) == [0, 200, 0, 200]


def test_from_data_gives_workers_disjoint_rows_for_one_sweep():
    data = {"x": np.arange(11), "y": csr_matrix(np.eye(11))}
    shares = [
        drain(io.MinibatchSourceFromData(data, io.FULL_DATA_SWEEP), 5, number_of_workers=2, worker_rank=r)
        for r in (0, 1)
    ]
    assert [[stream(m).asarray().tolist() for m in share] for share in shares] == [
        [[0, 2, 4], [5, 7, 9], [10]],
        [[1, 3], [6, 8], []],
    ]
    assert stream(shares[1][0], "y").asarray().indices.tolist() == [1, 3] and stream(
        shares[1][0], "y"
    ).shape == (2, 11)


def test_from_data_delivers_a_long_sequence_and_resumes():
    data = {"x": [np.full((n, 1), n) for n in (2, 7, 1, 1)], "y": np.arange(4.0)[:, None]}
    source, other = (io.MinibatchSourceFromData(data, max_samples=13) for _ in range(2))
    assert rows(source.next_minibatch(3)) == [[2, 2]]
    assert source.get_checkpoint_state() == {"cursor": 1, "total_num_samples": 2}
    other.restore_from_checkpoint(source.get_checkpoint_state())
    seen = [(rows(m), stream(m, "y").shape, stream(m).end_of_sweep) for m in drain(other, 3)]
    assert seen == [([[7] * 7], (1, 1), False), ([[1], [1]], (2, 1), True), ([[2, 2]], (1, 1), True)]


class Counting(io.UserMinibatchSource):
    def __init__(self, value, sequences, samples):
        self.given = value, sequences, samples
        super().__init__()

    def stream_infos(self):
        return [io.StreamInformation("x", 0, "dense", np.float32, (2,))]

    def next_minibatch(self, num_samples, number_of_workers=1, worker_rank=0, device=None):
        return {self.streams.x: io.MinibatchData(*self.given, sweep_end=True)}


@pytest.mark.parametrize("sparse", [False, True])
def test_a_user_minibatch_source_makes_its_own_data(sparse):
    from scipy.sparse import csr_matrix

    given = [np.array([[1, 0], [0, 2]]), np.array([[3, 0]])]
    source = Counting([csr_matrix(rows) for rows in given] if sparse else given, 2, 3)
    data = source.next_minibatch(3)[source["x"]]
    assert data.asarray().tolist() == [[[1, 0], [0, 2]], [[3, 0], [0, 0]]] and data.is_sparse == sparse
    assert data.mask.tolist() == [[2, 1], [2, 0]] and data.end_of_sweep and data.num_samples == 3
    assert not source.is_infinite() and source.get_checkpoint_state() == {}
    source.restore_from_checkpoint({})
    with pytest.raises(NotImplementedError, match="Counting must define"):
        source.restore_from_checkpoint({"at": 3})


def test_minibatch_data_of_one_array():
    assert io.MinibatchData(np.ones((4, 2)), 4, 4, False).shape == (4, 2)
    assert io.MinibatchData(np.ones((4, 3, 2)), 4, 12, False).mask.tolist() == [[2, 1, 1]] * 4
    with pytest.raises(ValueError, match="4 sequences and 12 samples, not 4 and 9"):
        io.MinibatchData(np.ones((4, 3, 2)), 4, 9, False)
    assert isinstance(io.MinibatchSourceFromData({"x": np.ones(2)}), io.UserMinibatchSource)


@pytest.mark.parametrize("crop", ["randomside", "multiview10"])
def test_images_with_one_key_get_their_own_random_numbers(tmp_path, crop):
    write_images(tmp_path, [(9, 9)])
    steps = [io.transforms.crop(crop, crop_size=2), io.transforms.color(contrast_radius=0.5)]
    listing = write(tmp_path / "map.txt", "same\t.../0.png\t0\n" * 8)
    deserializer = io.ImageDeserializer(listing, {"x": io.StreamDef("image", transforms=steps)})
    source = io.MinibatchSource(deserializer, max_sweeps=2)
    images = [image.tobytes() for minibatch in drain(source, 16) for image in stream(minibatch).asarray()]
    assert len(set(images)) == len(images) >= 16
