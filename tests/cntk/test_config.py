"""BrainScript's syntax, and reading what a config describes."""

import logging

import numpy as np
import pytest

import stoker
from stoker import StokerError
from stoker import cntk as io
from stoker.cntk.brainscript import parse
from stoker.cntk.config import open_config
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
        ("a = [ reader = [] ]; b = [ reader = [] ]", "several readers.* a, b"),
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
    opened = open_config(tmp_path / "a.cntk")
    assert opened.source["u2"]["y"].tolist() == [4, 5] and not opened.frame_mode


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
