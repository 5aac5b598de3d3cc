import base64
import pickle
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import stoker as st
from stoker.formats.images import maps
from stoker.source.base import files_of
from tests.images.making import KINDS, encoded, epoch, picture, write_map, write_mean

PICTURES = [picture(i, 9 + i, 14 - i) for i in range(5)]
FILES = [encoded(pixels) for pixels in PICTURES]


def assert_holds_the_pictures(source, ids="01234"):
    assert source.ids == list(ids)
    for i, record in enumerate(source):
        assert_array_equal(record["image"], PICTURES[i], strict=True)
        assert_array_equal(record["label"], np.int64(i), strict=True)


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))
    return path


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_map_file(tmp_path, kind):
    path = write_map(tmp_path / "a corpus é", FILES, kind)
    for source in (st.read_images(path), pickle.loads(pickle.dumps(st.read_images(path)))):
        assert_holds_the_pictures(source)
        assert (source.streams["image"].shape, source.streams["label"].classes) == (None, 5)


SAVED = {
    "bom": lambda text: b"\xef\xbb\xbf" + text,
    "crlf": lambda text: text.replace(b"\n", b"\r\n"),
    "cr": lambda text: text.replace(b"\n", b"\r"),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n \t\n\n"),
    "no final newline": lambda text: text[:-1],
    "extra blanks": lambda text: text.replace(b"\t", b" \t\t ").replace(b"\n", b" \t\n "),
}


@pytest.mark.parametrize("kind", ["plain", "base64"])
@pytest.mark.parametrize("saved", SAVED)
def test_map_files_as_people_save_them(tmp_path, kind, saved):
    assert_holds_the_pictures(st.read_images(edit(write_map(tmp_path, FILES, kind), SAVED[saved])))


@pytest.mark.parametrize("kind", ["plain", "base64"])
@pytest.mark.parametrize("block", [1, 7, 13, 600])
def test_lines_may_cross_blocks(tmp_path, monkeypatch, kind, block):
    monkeypatch.setattr(maps, "BLOCK_BYTES", block if kind == "plain" else 20 * block + 1)
    path = edit(write_map(tmp_path, FILES, kind), lambda text: text.replace(b"\n", b"\r\n\r\n"))
    assert_holds_the_pictures(st.read_images(path))
    with pytest.raises(st.FormatError, match="line 9"):
        st.read_images(path, classes=4)[4]


@pytest.mark.parametrize("kind", ["plain", "base64"])
def test_keys_are_any_strings(tmp_path, kind):
    keys, path = ["b", "007", "é 1", "a.b/c", "7"], write_map(tmp_path, FILES, kind)
    path.write_text(
        "".join(f"{key}\t{line}\n" for key, line in zip(keys, path.read_text().splitlines(), strict=True))
    )
    assert_holds_the_pictures(st.read_images(path), keys)


def test_a_key_does_not_pass_for_a_lost_label(tmp_path):
    text = base64.b64encode(FILES[0]).decode()
    (tmp_path / "map.txt").write_text(f"0\t3\t{text}\n1\t{text}\n")
    with pytest.raises(st.FormatError, match=r"line 2.*a key, a label and an image"):
        st.read_images(tmp_path / "map.txt")[1]


def test_paths_start_from_the_working_directory_and_may_hold_odd_signs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "me@").mkdir()
    names = ["a@2x.png", "me@/b.png", "$HOME.png", "with space.png", "[1].png"]
    for name, data in zip(names, FILES, strict=True):
        (tmp_path / name).write_bytes(data)
    (tmp_path / "me@/map.txt").write_text("".join(f"{name}\t{i}\n" for i, name in enumerate(names)))
    assert_holds_the_pictures(st.read_images("me@/map.txt"))


@pytest.mark.parametrize("label", ["1.9x", "-1", "cat", "5", "9" * 30])
def test_a_bad_label_names_its_line_and_can_be_skipped(tmp_path, label):
    path = edit(write_map(tmp_path, FILES), lambda text: text.replace(b"\t2\n", f"\t{label}\n".encode()))
    source = st.read_images(path, classes=5)
    with pytest.raises(st.FormatError, match=f"map.txt, line 3.*from 0 to 4, but found '{label}'"):
        epoch(source, 1)
    assert len(epoch(source, 1, on_error="skip")) == 4
    unlabelled = st.read_images(path, labels=False)
    assert list(unlabelled.streams) == ["image"]
    assert len(epoch(unlabelled, 1)) == 5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace(b"\t", b" "), "line 1.*found no tab.*None of the 5 records"),
        (lambda text: text.replace(b"\t", b"\t1\t2\t"), "found 4 columns"),
        (lambda text: text.decode().encode("utf-16"), "UTF-16"),
        (lambda text: text.replace(b"...", b"k" * 8190 + b"\t..."), "longer than the limit"),
        (lambda text: b"", "lists no images"),
        (lambda text: text.replace(b"...", b"elsewhere"), "elsewhere/0.img.*Relative paths start from"),
    ],
)
def test_a_useless_map_file_is_refused_at_once(tmp_path, change, message):
    with pytest.raises(st.FormatError, match=message):
        st.read_images(edit(write_map(tmp_path, FILES), change))


@pytest.mark.parametrize("kind", KINDS)
def test_an_unreadable_image_is_named_and_counts_as_an_error(tmp_path, kind):
    source = st.read_images(write_map(tmp_path, [FILES[0][:-30], *FILES[1:]], kind))
    source = source.transform(image=st.transforms.Scale(4, 4))
    with pytest.raises(
        st.FormatError, match=r"(0\.img|a\.zip, byte 0|map\.txt, line 1), key '0': cannot decode"
    ):
        epoch(source)
    assert len(epoch(source, on_error="skip")) == 4


def test_a_missing_file_is_noticed_and_so_is_its_return(tmp_path):
    path = write_map(tmp_path, FILES)
    (tmp_path / "1.img").unlink()
    with pytest.raises(st.FormatError, match=r"line 2.*1\.img.*No such file"):
        st.read_images(path)[1]
    (tmp_path / "1.img").write_bytes(FILES[1])
    assert_holds_the_pictures(st.read_images(path))


def test_bad_base64(tmp_path):
    path = edit(write_map(tmp_path, FILES, "base64"), lambda text: text.replace(b"1\tiV", b"1\t!V"))
    with pytest.raises(st.FormatError, match=r"line 2.*not valid base64"):
        st.read_images(path)[1]


def test_zip64_after_other_data_with_backslashes_and_accents(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, open(tmp_path / "a.bin", "wb") as file:
        patch.setattr(zipfile, "ZIP64_LIMIT", 10)
        file.seek(5 << 30)  # A hole: the members lie beyond 4 GB.
        with zipfile.ZipFile(file, "w") as archive:
            for i, data in enumerate(FILES):
                archive.writestr(f"é/{i}@.png", data)
    (tmp_path / "map.txt").write_text("".join(f".../a.bin@\\é\\{i}@.png\t{i}\n" for i in range(5)))
    assert_holds_the_pictures(st.read_images(tmp_path / "map.txt"))


def test_zip_names_in_utf8_without_the_flag(tmp_path):
    path = write_map(tmp_path, FILES, "stored")
    for file in (path, tmp_path / "a.zip"):
        edit(file, lambda data: data.replace(b"in/", "é/".encode()))
    assert_holds_the_pictures(st.read_images(path))


def test_faults_of_zip_members(tmp_path):
    path = write_map(tmp_path, FILES, "stored")
    with zipfile.ZipFile(tmp_path / "a.zip", "a") as archive:
        archive.writestr("bz", FILES[0], zipfile.ZIP_BZIP2)
    edit(tmp_path / "a.zip", lambda data: data.replace(FILES[1], FILES[1][:-1] + b"!"))
    edit(path, lambda text: text + b".../a.zip@/bz\t0\n.../a.zip@/x\t0\n.../b.zip@/x\t0\n.../map.txt@/x\t0\n")
    source = st.read_images(path)
    for record, message in {
        1: "checksum",
        5: "method 12",
        6: "'x' is not there",
        7: "b.zip: cannot",
        8: "as a zip",
    }.items():
        with pytest.raises(st.FormatError, match=message):
            source[record]
    assert len(epoch(source, 1, on_error="skip")) == 4


def test_class_folders(tmp_path, caplog):
    names = [
        "ant/1.png",
        "ant/deep/2.PNG",
        "cat/0.png",
        "loose.png",
        "cat/._0.png",
        ".hidden/0.png",
        "cat/notes.txt",
    ]
    for i, name in enumerate(names):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(FILES[i % 5])
    (tmp_path / "bee").mkdir()
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    source = st.read_images(tmp_path)
    assert source.ids == names[:3]
    assert [int(record["label"]) for record in source] == [0, 0, 2]
    assert source.streams["label"].classes == 3
    assert_array_equal(source["ant/deep/2.PNG"]["image"], PICTURES[1])
    assert "loose.png" in caplog.text
    assert st.read_images(tmp_path, labels=False).ids == names[:4]
    for folder, options, message in [
        ("ant/deep", {}, "labels=False"),
        ("bee", {}, "no image"),
        ("", {"classes": 2}, "3 subfolders"),
    ]:
        with pytest.raises(st.FormatError, match=message):
            st.read_images(tmp_path / folder, **options)


def test_images_without_transforms_batch_only_if_they_have_one_shape(tmp_path):
    assert_array_equal(epoch(st.read_images(write_map(tmp_path / "a", FILES[:1] * 3))), [PICTURES[0]] * 3)
    with pytest.raises(st.StokerError, match="Scale"):
        epoch(st.read_images(write_map(tmp_path / "b", FILES)))


@pytest.mark.parametrize("options", [{"color": "grey"}, {"classes": 0}])
def test_bad_options(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        st.read_images(tmp_path, **options)


def test_no_image_of_a_folder_is_lost_for_its_ending(tmp_path):
    (tmp_path / "cat").mkdir()
    for name, data in {
        "A.PNG": encoded(picture(0, 2, 2)),
        "b.heic": b"\0\0\0 ftypheic",
        "c.txt": b"notes",
    }.items():
        (tmp_path / "cat" / name).write_bytes(data)
    source = st.read_images(tmp_path)
    assert source.ids == ["cat/A.PNG", "cat/b.heic"] and source[0]["image"].shape == (2, 2, 3)
    with pytest.raises(st.FormatError, match=r"b\.heic.*expected JPEG"):
        source[1]


def test_an_image_source_tells_all_its_files(tmp_path):
    listing, mean = write_map(tmp_path, [encoded(picture(0, 2, 2))], "stored"), tmp_path / "mean.xml"
    source = st.read_images(listing).transform(
        image=st.transforms.Normalize(write_mean(mean, np.zeros((2, 2, 3))))
    )
    assert set(files_of(source)) == {str(listing), str(tmp_path / "a.zip"), str(mean)}
