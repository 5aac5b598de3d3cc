"""BrainScript's syntax, and reading what a config describes."""

import logging
import os

import numpy as np
import pytest

import stoker
from stoker import StokerError
from stoker import cntk as io
from stoker.cntk.brainscript import parse
from stoker.cntk.config import ConfiguredReader
from stoker.source.base import files_of
from tests.cntk.making import STATES, rows, stream, text, values, write, write_images, write_speech

NETWORK = """
    BrainScriptNetworkBuilder = {
        include "$NotDefined$/layers.bs"   # An unbalanced ( in a comment
        Gate {n, act='relu'} = x => act (x .* Param {(n : 1)})
        out = if n > 1 then [ a = "}" ].a else Gate {3} (x)
    }
"""
TEXT = """[ type = CNTKTextFormatDeserializer; module = "any"; file = $ConfigDir$/x.ctf
    input = [ x = [ dim = 1; format = "dense" ] ] ]"""
SPEECH = """
    x = [ dim = 1; contextWindow = 1; type = "real"; scpFile = "$ConfigDir$/a.scp" ]
    y = [ mlfFile = "$ConfigDir$/a.mlf"; labelMappingFile = "$ConfigDir$/states"; labelDim = 7 ]
"""


@pytest.fixture
def load(tmp_path):
    text(tmp_path, [3, 1, 2])
    write_speech(tmp_path, [3, 1, 2])
    return lambda content, *args, **options: io.from_config(
        write(tmp_path / "a.cntk", content), *args, **options
    )


def top(content, **variables):
    return parse(content, "a.cntk", variables)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("v = 1; V = 2", 2),
        ("v = a#b # comment", "a#b"),
        ('v = "a ; # [b"', "a ; # [b"),
        (r"v = C:\my data\n.txt", r"C:\my data\n.txt"),
        ('2nd = "x"; b = $2ND$/y\r\nv\t= "$b$/z"\r\n', "x/y/z"),
        ("v = 5$", "5$"),
        ("v = TRUE", True),
        ("v = ()", []),
        ("v = (\n a :\n b\n : 'c d'\n)", ["a", "b", "c d"]),
        ("v = [a = 1; b = [c = 2]]\nv = [b = [d = 3];]", {"a": 1, "b": {"c": 2, "d": 3}}),
        ("v = {a = 1}\nv = {b = 2}", {"b": 2}),
        ("v ( {a = 1} : [] )", [{"a": 1}, {}]),
        ("v =\n[ a = 1 ]", {"a": 1}),
        ("n = 1; b = [ a = $n$ ]; v = [ n = 2; c = $b$ ]", {"n": 2, "c": {"a": 2}}),
        ("d = x; v = [ d = $d$/y ]", {"d": "x/y"}),
        ("unused = $missing$; v = 1", 1),
    ],
)
def test_syntax(content, expected):
    assert top(content)["v"] == expected


def test_arrays_and_booleans():
    options = top('a = 1:2*3; b = "4:5"; c = 6; d = (x*2 : y); u = s3://b/a:c; t = T; f = 0')
    assert [options.integers(name) for name in "abc"] == [[1, 2, 2, 2], [4, 5], [6]]
    assert options.array("d") == ["x", "x", "y"] and options.array("u") == ["s3://b/a", "c"]
    assert options.flag("t") and not options.flag("f", True)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ("a = 1\nreader = [\n b = 2", r"line 2: this '\[' is never closed"),
        ("reader = [\n b = 2 }", r"line 2: '}' does not match the '\[' of line 1"),
        ('\n\nb = "x\nc = 1', "line 3: a quotation mark"),
        ("reader = [\n\n randomize false ]", "line 3: expected name = value"),
        ("reader = [ deserializers = ( [a=1]\n [b=2] ) ]", "line 2: expected a ':'"),
        (
            "DataDir = x\nreader = [ randomize = $DataDri$ ]",
            r"line 2: \$DataDri\$ is not defined. Did you mean \$DataDir\$",
        ),
        ("a = $b$; b = $a$; reader = [ randomize = $a$ ]", "itself"),
        ("reader = [\n frameMode = yes ]", "line 2: .*true or false"),
        ("reader = [ truncated = true; deserializers = () ]", "truncationLength is missing"),
        ("reader = [ deserializers = [ type = ImageDeserialiser ] ]", "Did you mean 'ImageDeserializer'"),
        ("reader = [ readerType = HTKMLFReader; truncated = true ]", "needs frameMode = false"),
        ("a = [ reader = [] ]; b = [ reader = [] ]", "several readers.* a.reader, b.reader"),
        ("a = 1", "no reader"),
        ("a = " + "(" * 65 + ")" * 65, "nested"),
        ("#" * 2**20 + "\n", "at most"),
        ("reader = [ deserializers = x*999999999 ]", "100,000 items"),
        ("v0 =\n" + "".join(f"v{i + 1} = $v{i}$$v{i}$\n" for i in range(40)) + "reader = $v40$", "limit"),
        ("a = " + "x" * 9999 + "\nreader = " + "$a$" * 999, "characters"),
        ("".join(f"v{i} = {'(' * 60}$v{i + 1}${')' * 60}\n" for i in range(60)) + "reader = $v0$", "limit"),
        ("reader = []".encode("utf-16"), "UTF-16"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_errors_name_the_place(load, content, problem):
    with pytest.raises(StokerError, match=rf"a\.cntk.*{problem}"):
        load(content)


def test_a_whole_file(load, caplog):
    content = f"""\ufeff# Two commands
        command = train:test; shuffle = true
        // A comment of the other language
        train = {{ {NETWORK}
            SGD = [ learningRatesPerMB = 0.8:3.2*14:0.08 ]
            reader = [ randomize = $shuffle$; deserializers = ( {TEXT} ) ]
        }}
        test = [ truncated = true; reader = [ randomize = false; truncationLength = 2
            deserializers = {TEXT} ] ]
    """.replace("\n", "\r\n")
    source = load(content, "Train", shuffle=False)
    assert source.is_infinite() and rows(source.next_minibatch(9)) == [
        [0, 1, 2],
        [100],
        [200, 201],
        [0, 1, 2],
    ]
    assert rows(load(content, "test").next_minibatch(2)) == [[0, 1]] and not caplog.records


def test_a_misspelt_option_gets_a_suggestion(load, caplog):
    load(f"reader = [\n randomise = false\n deserializers = {TEXT} ]")
    assert "line 2" in caplog.text and "Did you mean 'randomize'" in caplog.text


def test_seed_precision_and_verbosity(load, tmp_path, caplog):
    caplog.set_level(logging.ERROR, "stoker")
    write(tmp_path / "x.ctf", "".join(f"|x {i}.1\n" for i in range(50)))
    content = f"precision = double; reader = [ verbosity = 1; deserializers = {TEXT} ]"
    first, second = (
        stream(load(content, randomizationSeed=seed).next_minibatch(50)).asarray().ravel() for seed in (1, 2)
    )
    assert (
        sorted(first) == sorted(second) == [i + 0.1 for i in range(50)] != first.tolist() != second.tolist()
    )
    assert logging.getLogger("stoker").level == logging.INFO


def test_the_older_text_reader(load):
    content = """reader = [ readerType = CNTKTextFormatReader; randomize = None; skipSequenceIds = t
        file = $f$; input = $s$ ]"""
    source = load(content, f="$ConfigDir$/x.ctf", s="[ word = [ alias = x; dim = 1; format = dense ] ]")
    assert rows(source.next_minibatch(2), "word") == [[0], [1]]


def test_the_older_speech_reader(load, tmp_path):
    def reader(options):
        return load(f"t = [ reader = [ readerType = HTKMLFReader; {options} \n {SPEECH} ] ]")

    assert rows(reader("readMethod = none").next_minibatch(2)) == [[0], [1]]
    assert values([reader("randomize = 5000").next_minibatch(6)]) != [0, 1, 2, 100, 200, 201]
    assert rows(reader("randomize = None; frameMode = false").next_minibatch(4)) == [[0, 1, 2], [100]]
    slots = reader(
        "randomize = none; frameMode = false; truncated = true; nbruttsineachrecurrentiter = 2:9"
    ).next_minibatch(2)
    assert rows(slots) == [[0, 1], [100], [200]] and slots.slots.tolist() == [0, 1, 1]
    opened = ConfiguredReader(tmp_path / "a.cntk")
    assert opened.source()["u2"]["y"].tolist() == [4, 5] and not opened.settings.frame_mode


@pytest.mark.parametrize(("window", "first"), [("3", [0, 0, 1]), ("0:2", [0, 1, 2])])
@pytest.mark.parametrize("files", ["list.txt", "one.mlf:two.mlf"])
def test_speech_deserializers(load, tmp_path, monkeypatch, window, first, files):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "one.mlf", '#!MLF!#\n"u0"\n0 2 a 5\n2 3 b 6\n.\n')
    write(tmp_path / "two.mlf", '#!MLF!#\n"u1"\n0 1 a 1\n.\n')
    write(tmp_path / "list.txt", "one.mlf\r\n\r\ntwo.mlf\r\n")
    write(tmp_path / "b.scp", "u0=a.htk[0,2]\nu1=a.htk[3,3]")
    source = load(f"""reader = [ randomize = false; deserializers = (
        [ type = HTKFeatureDeserializer; input = [ x = [ dim = 1; contextWindow = {window}
            scpFile = b.scp; prefixPathInSCP = $ConfigDir$ ] ] ] :
        [ type = HTKMLFDeserializer; input = [ y = [ dim = {STATES}
            mlfFileList = {files}; phoneBoundaries = true ] ] ] ) ]""")
    x, y = source.next_minibatch(4).values()
    assert x.asarray()[0, 0].tolist() == first
    assert y.asarray().argmax(-1).tolist() == [[5, 5, 6], [1, 0, 0]] and y.asarray().max(-1).tolist() == [
        [2, 1, 2],
        [2, 0, 0],
    ]


def test_images_keep_their_layout_without_transpose(load, tmp_path):
    write_images(tmp_path, [(4, 6)] * 2)
    source = load("""reader = { randomize = false; deserializers = ({ type = ImageDeserializer
        file = $ConfigDir$/map.txt
        input = { x = { transforms (
            { type = Crop; cropType = Center; sideRatio = 0.5:0.9; hflip = false } :
            { type = Scale; width = 2; height = 2; channels = 3 } : { type = Cast } ) }
        y = { labelDim = 2 } } }) }""")
    x, y = source.next_minibatch(2).values()
    assert x.shape == (2, 1, 2, 2, 3) and x.asarray()[0, 0, 0, 0].tolist() == [10, 20, 42] and y.is_sparse


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("channels = 3", (2, 1, 3, 2, 4)),
        ("channels = 1; mbFormat = nhwc", (2, 1, 2, 4, 1)),
        ("channels = 3; cropType = multiview10", (20, 1, 3, 2, 4)),
    ],
)
def test_the_older_image_reader(load, tmp_path, options, shape):
    write_images(tmp_path, [(4, 6)] * 2)
    source = load(f"""reader = [ readerType = ImageReader; file = $ConfigDir$/map.txt; randomize = NONE
        x = [ width = 4; height = 2; {options} ]; y = [ labelDim = 3 ] ]""")
    x, y = source.next_minibatch(shape[0]).values()
    assert x.shape == shape and not y.is_sparse and y.asarray()[[0, -1], 0].tolist() == [[1, 0, 0], [0, 1, 0]]


def test_colour_intensity_and_mean_are_in_bgr_order(load, tmp_path):
    def matrix(name, rows, columns, data):
        sizes = f"<rows>{rows}</rows><cols>{columns}</cols><dt>f</dt>"
        return f'<{name} type_id="opencv-matrix">{sizes}<data>{data}</data></{name}>'

    def pixels(options):
        content = f"""reader = [ readerType = ImageReader; file = $ConfigDir$/map.txt
            x = [ width = 1; height = 1; channels = 3; {options} ] ]"""
        return stream(load(content).next_minibatch(20)).asarray().reshape(20, 3)

    write_images(tmp_path, [(1, 1)])
    only_red = matrix("EigVal", 1, 3, "1 0 0") + matrix("EigVec", 3, 3, "1 0 0 0 1 0 0 0 1")
    mean = "<Channel>3</Channel><Row>1</Row><Col>1</Col>" + matrix("MeanImg", 1, 3, "1 2 3")
    write(tmp_path / "a.xml", f"<opencv_storage>{only_red}{mean}</opencv_storage>")
    shifted = pixels("intensityFile = $ConfigDir$/a.xml; intensityStdDev = 2; meanFile = $ConfigDir$/a.xml")
    assert (shifted[:, :2] == [9, 18]).all() and 1 < shifted[:, 2].std() < 4
    factors = pixels("contrastRadius = 0.5") / [10, 20, 30]
    assert np.allclose(factors, factors[:, :1]) and 0.5 <= factors.min() < 1 < factors.max() <= 1.5


def test_users_types_join_with_the_built_in_ones(load):
    def weights(options):
        return stoker.from_arrays(data=np.array([[1.0], [2.0]]) * options["factor"], ids=["2", "0"])

    def shift(options):
        return lambda array, rng: array + options["by"]

    own = """[ type = Weights; factor = 10
        input = [ w = [ transforms = ( [ type = Shift; by = 0.5 ] : [ type = Negate ] ) ] ] ]"""
    types = {"Weights": weights, "Shift": shift, "Negate": lambda array, rng: -array}
    minibatch = load(
        f"reader = [ randomize = false; deserializers = ( {TEXT} : {own} ) ]", types=types
    ).next_minibatch(5)
    assert rows(minibatch) == [[0, 1, 2], [200, 201]] and stream(
        minibatch, "w"
    ).asarray().ravel().tolist() == [-20.5, -10.5]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("= 20", "= 65536"),
        ("contextWindow = 1", "contextWindow = 1:100000000"),
        ("dim = 1", "dim = 100000001"),
    ],
)
def test_sizes_that_would_exhaust_memory_are_refused(load, old, new):
    reader = f"readerType = HTKMLFReader; frameMode = false; truncated = true; truncationLength = 20 {SPEECH}"
    with pytest.raises(StokerError, match="must be a whole number up to 4,096"):
        load(f"reader = [ {reader.replace(old, new)} ]")


@pytest.mark.parametrize(
    ("stated", "problem"),
    [
        ("dim = 2000000000", "up to 16,777,216"),
        ("dim = 9999:9999", "multiply"),
        ("dim = 1; alias = 'a b'", "field"),
    ],
)
def test_a_text_stream_that_cannot_exist_is_refused_with_its_line(load, stated, problem):
    with pytest.raises(StokerError, match=f"line 2.*{problem}"):
        load(f"reader = [ deserializers = ( {TEXT.replace('dim = 1', stated)} ) ]")


def numbered_reader(number):
    return f"[ readerType = CNTKTextFormatReader; file = $ConfigDir$/x.ctf; input = [ r{number} = $x$ ] ]"


READERS = f"""x = [ alias = x; dim = 1; format = dense ]; loop = [ again = $loop$ ]
    Train = {{ {NETWORK}
        reader = {numbered_reader(1)}; cvReader = {numbered_reader(2)} }}
    test = [ reader = {numbered_reader(3)}; inner = [ held_out = {numbered_reader(4)} ] ]"""


@pytest.mark.parametrize(
    ("section", "number"),
    [
        ("train", 1),
        ("Train.reader", 1),
        ("train.cvReader", 2),
        ("TRAIN/cvreader", 2),
        ("cvReader", 2),
        ("test", 3),
        ("test.inner.held_out", 4),
        ("held_out", 4),
    ],
)
def test_any_reader_can_be_chosen_by_its_path(load, section, number):
    assert list(load(READERS, section).streams) == [f"r{number}"]


def test_a_path_that_names_no_one_reader_lists_them(load):
    with pytest.raises(StokerError, match=r"no reader 'test.cvReader'; name one of .*Train.cvReader"):
        load(READERS, "test.cvReader")
    for section in (None, "reader"):
        with pytest.raises(StokerError, match=r"several readers; name one of Train.reader, test.reader"):
            load(READERS, section)


def test_a_reader_beside_its_cv_reader_needs_no_section(load):
    content = f"x = [ alias = x; dim = 1; format = dense ]; t = [ reader = {numbered_reader(1)}"
    assert list(load(f"{content}; cvReader = {numbered_reader(2)} ]").streams) == ["r1"]


@pytest.mark.parametrize("streams", ["y = []", "y = []; z = []"])
def test_options_of_streams_may_stand_on_their_deserializer(load, tmp_path, caplog, streams):
    write(tmp_path / "y.ctf", "0 |y 1 |z 1\n1 |y 1 |z 1\n2 |y 1 |z 1\n")
    source = load(f"""reader = [ randomize = false; deserializers = ( {TEXT} :
        [ type = CNTKTextFormatDeserializer; file = $ConfigDir$/y.ctf; definesMBSize = true
          dim = 1; format = dense; input = [ {streams} ] ] ) ]""")
    assert rows(source.next_minibatch(3)) == [[0, 1, 2], [100], [200, 201]] and not caplog.records


@pytest.mark.parametrize("empty", ["", '""', '" "', "$Nothing$"])
@pytest.mark.parametrize(
    ("option", "reader"),
    [
        ("file", "readerType = CNTKTextFormatReader; input = [ x = [ dim = 1; format = dense ] ]\n @"),
        ("file", "readerType = CNTKBinaryReader\n @"),
        ("file", "readerType = ImageReader; x = [ width = 1; height = 1; channels = 3 ]\n @"),
        ("scpFile", "readerType = HTKMLFReader; x = [ dim = 1\n @ ]"),
        ("mlfFile", "readerType = HTKMLFReader; y = [ labelDim = 1\n @ ]"),
        ("mlfFileList", "readerType = HTKMLFReader; y = [ labelDim = 1\n @ ]"),
        ("rx", "readerType = Kaldi2Reader; x = [ dim = 1; scpFile = counts\n @ ]"),
    ],
)
def test_an_empty_path_names_its_option_and_line(load, option, reader, empty):
    with pytest.raises(StokerError, match=rf"a\.cntk, line 2: .*{option} is empty"):
        load(f"reader = [ {reader.replace('@', f'{option} = {empty}')} ]", Nothing="")


@pytest.mark.parametrize(
    ("block", "advice"),
    [
        ("readerType = UCIFastReader", "no UCIFastReader.*uci2ctf.*CNTKTextFormatReader"),
        ("readerType = LMSequenceReader", "no LMSequenceReader.*txt2ctf"),
        ("readerType = LibSVMBinaryReader", "no LibSVMBinaryReader.*sparse"),
        ("deserializers = ( [ type = LatticeDeserializer ] )", "no LatticeDeserializer.*read_egs"),
        ("deserializers = ( [ type = HTKMLFBinaryDeserializer ] )", "Use HTKMLFDeserializer"),
    ],
)
def test_what_is_not_provided_is_refused_by_name(load, block, advice):
    with pytest.raises(StokerError, match=f"line 2: .*{advice}"):
        load(f"reader = [\n {block} ]")


KALDI = """reader = [ readerType = Kaldi2Reader; readMethod = blockRandomize; randomize = none; frameMode = false
    x = [ dim = 3; scpFile = counts; rx = feats; featureTransform = NO_FEATURE_TRANSFORM ]
    y = [ mlfFile = labels; labelDim = 3; labelMappingFile = mapping ] ]"""
KALDI_FILES = {
    "feats.ark": "a [\n 1\n 2 ]\nunlisted [\n 9 ]\nb [\n 3\n 4\n 5 ]\n",
    "post.ark": "a [ 7 1 ] [ 0 1 ] \nb [ 4 1 ] [ 4 1 ] [ 7 1 ] \n",
    "ali.ark": "a 7 0\nb 4 4 7\n",
    "counts": "b 3 \r\na 2 \r\n",
    "feats": "ark:feats.ark\n",
    "labels": "ark:post.ark\n",
    "mapping": "7\n4\n0\n",
}


@pytest.fixture
def kaldi(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def opened(files, config=KALDI, **options):
        for name, content in (KALDI_FILES | files).items():
            write(tmp_path / name, content)
        return load(config, **options)

    return opened


@pytest.mark.parametrize("labels", ["ark:post.ark", "ark:ali.ark", "ark:cat post.ark |"])
def test_the_kaldi_reader(kaldi, labels, caplog):
    minibatch = kaldi({"labels": labels}, allow_commands="|" in labels).next_minibatch(5)
    assert minibatch.ids == ["b", "a"] and not caplog.records
    assert rows(minibatch) == [[3, 3, 4, 3, 4, 5, 4, 5, 5], [1, 1, 2, 1, 2, 2]]
    assert minibatch.to_torch()["y"].data.tolist() == [[1, 1, 0], [0, 2, -100]]
    shuffled = KALDI.replace("randomize = none; frameMode = false", "")
    x, y = kaldi({"labels": labels}, shuffled, allow_commands=True).next_minibatch(5).values()
    pairs = zip(x.asarray()[:, 0, 1].tolist(), y.asarray()[:, 0].argmax(1).tolist(), strict=True)
    assert sorted(pairs) == [(1, 0), (2, 2), (3, 1), (4, 1), (5, 0)]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"labels": "ark:touch ran |"}, "line 3: .*allow_commands=True"),
        ({"labels": "ark:touch ran |\x0c\xa0"}, "line 3: .*allow_commands=True"),
        ({"counts": "c 3"}, "key 'c'.*lacks this key"),
        ({"counts": "b 4"}, "key 'b'.*frames, 3, but found '4'"),
        ({"mapping": "7\n4\n"}, "key 'a'.*label 0 is not among"),
        ({"post.ark": "a [ 7 0.5 0 0.5 ] [ 0 1 ] \nb [ 4 1 ] [ 4 1 ] [ 7 1 ] \n"}, "key 'a'.*single label"),
    ],
)
def test_the_kaldi_reader_refuses(kaldi, files, problem):
    with pytest.raises(StokerError, match=problem):
        kaldi(files).next_minibatch(5)
    assert not os.path.exists("ran")


def test_a_feature_transform_is_never_passed_over(kaldi):
    with pytest.raises(StokerError, match=r"line 2: .*nnet-forward"):
        kaldi({}, KALDI.replace("NO_FEATURE_TRANSFORM", "final.feature_transform"))


def test_a_config_tells_all_its_files(kaldi, load, tmp_path):
    def names():
        return {os.path.basename(path) for path in files_of(ConfiguredReader("a.cntk").source())}

    kaldi({})
    assert names() == {"a.cntk", *KALDI_FILES} - {"ali.ark"}
    write(tmp_path / "list", "a.mlf")
    load(
        f"reader = [ readerType = HTKMLFReader {SPEECH.replace('$ConfigDir$/a.mlf', 'list')} ]".replace(
            "mlfFile", "mlfFileList"
        )
    )
    assert names() == {"a.cntk", "a.scp", "a.htk", "list", "a.mlf", "states"}
