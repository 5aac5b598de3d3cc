import pytest

from stoker.formats.kaldi.specifiers import (
    parse_rspecifier,
    parse_rxfilename,
    parse_wspecifier,
    parse_wxfilename,
)


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (parse_rxfilename, "", ("standard", "", 0)),
        (parse_rxfilename, "a | b |", ("command", "a | b", 0)),
        (parse_rxfilename, "c:/my é.ark:007", ("file", "c:/my é.ark", 7)),
        (parse_rxfilename, "a:1x", ("file", "a:1x", 0)),
        (parse_wxfilename, "| gzip > a", ("command", "gzip > a", 0)),
        (parse_rspecifier, "p,scp,t,bg:a:b", ("scp", "a:b", True, False, False, False)),
        (parse_rspecifier, "ark,s,cs,o,p,np,no:", ("ark", "", False, True, True, False)),
        (parse_wspecifier, "t,ark,f,scp:a,b,c", ("a", "b,c", True, True, False)),
        (parse_wspecifier, "scp,t,b,f,nf,p:a", (None, "a", False, False, True)),
    ],
)
def test_names(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "texts"),
    [
        (parse_rxfilename, ["| a", "a | b", " a", "a ", "ark:a", ":12", "a:" + "9" * 30]),
        (parse_wxfilename, ["a |", "a:12"]),
        (parse_rspecifier, ["a.ark", "t:a", "ark,scp:a", "ark,ark:a", "ark,f:a", "ark,:a", "ark:a "]),
        (parse_wspecifier, ["scp,ark:a,b", "ark,scp:a", "ark,s:a", "ark,scp:-,b", "ark,scp:| cat,b"]),
    ],
)
def test_malformed_names(parse, texts):
    for text in texts:
        with pytest.raises(ValueError):
            parse(text)
