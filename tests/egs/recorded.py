"""Commands whose status and outputs are recorded from Kaldi, by `python -m tests.egs.recorded`."""

import hashlib
import json
import os
import shlex
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

DATA = Path(__file__).with_name("data")
RECORD = DATA / "kaldi.json"

_TABLES = "--weights=ark:weights --outputs=ark:names"
_EITHER_KIND = [
    "copy ark:@ ark:out1 ark,t:out2 ark,scp:out3,out4",
    "copy ark:@.txt ark:out",
    "copy ark:@.txt ark,t:out",
    "copy scp:@.scp ark,t,scp,f:out1,out2",
    "copy 'ark,bg:cat @ @.txt @ |' 'ark:| cat > out'",
    "copy --random --srand=-3 --keep-proportion=2.3 ark:@ ark:out1 ark:out2 ark:out3",
    "copy --random=T --keep_proportion=.4 -- ark:@ ark:out",
    "copy --keep-proportion=0 ark:@ ark:out",
    *(f"copy --Frame-Shift={shift} ark:@ ark:out" for shift in (-2, -1, 1, 2, 200)),
    "copy --left-context=1 --frame-shift=2 ark:@ ark:out",
    "copy --left-context=9 --right-context=0 ark:@ ark,t:out",
    "copy --left-context=9 --right-context=9 ark:@ ark:out",
    f"copy {_TABLES} --keep-proportion=1.5 --random --frame-shift=1 scp:@.scp ark:out1 ark:out2",
    "copy --weights=ark,s,cs:weights ark:@ ark:out",
    "copy --weights=scp:weights.scp ark:@ ark:out",
    "copy --weights=ark:weights.ark ark:@ ark:out",
    "copy --weights=ark,s,cs:weights 'ark:cat @ @ |' ark:out",
    "copy --config=conf --frame-shift=1 ark:@ ark:out",
    "copy ark:@ scp,p:places",
    "copy ark:@ scp:places",
    "copy 'ark,p:head -c 3000 @ |' ark:out",
    "copy 'ark:head -c 3000 @ |' ark:out",
    "copy 'scp,p:echo x nowhere:3 | cat - @.scp |' ark:out",
    "copy 'scp:echo x nowhere:3 | cat - @.scp |' ark:out",
    "copy ark:/dev/null ark:out",
    "copy ark:@",
    "copy --help",
    *(
        f"copy {bad} ark:@ ark:out"
        for bad in ("--srand 1", "--srand=1x", "--random=yes", "--no", "--config=no")
    ),
    *(f"copy {bad} ark:out" for bad in ("@", "ark,x:@", "ark,scp:@", "'ark:@ '", "ark:no", "'ark:| cat @'")),
    *(f"copy ark:@ {bad}" for bad in ("out", "scp,ark:out1,out2", "ark:out:12", "'ark:cat |'", "ark:no/out")),
    "shuffle --buffer-size=1 ark:@ ark:out",
    "shuffle --buffer-size=5 --srand=1 scp:@.scp ark,t:out",
    "shuffle --buffer-size=500 ark:@ ark:out",
    "shuffle ark:/dev/null ark:out",
    "shuffle ark:@ ark:out1 ark:out2",
    *(f"subset --n={n} ark:@ ark:out" for n in (0, 1, 2, 7, 100)),
    "subset --srand=8 scp:@.scp ark:out",
    "subset --n=5 --randomize-order=false ark:@ ark:out",
    "subset ark:/dev/null ark:out",
    "merge ark:@ ark:out",
    *(f"merge --minibatch-size={size} ark:@ ark:out" for size in (1, 3, "10=2/40=5", "9=4/13=2/29=3/21=5")),
    "merge --minibatch-size=4 --compress --measure-output-frames=x ark:@ ark:out",
    "merge --minibatch-size=2 --discard-partial-minibatches=false ark:@.txt ark,t:out",
    *(f"merge --minibatch-size={bad} ark:@ ark:out" for bad in ("0", "3:2", "2,", "2/4", "5=2/5=3", "a", "")),
]
CASES = [
    *(f"nnet3-chain-{case.replace('@', 'chain').replace(' ', '-egs ', 1)}" for case in _EITHER_KIND),
    *(f"nnet3-{case.replace('@', 'plain').replace(' ', '-egs ', 1)}" for case in _EITHER_KIND),
    "nnet3-chain-copy-egs ark:plain ark:out",
    "nnet3-copy-egs ark:chain ark:out",
    "nnet3-chain-copy-egs --frame=1 ark:chain ark:out",
    *(f"nnet3-chain-copy-egs ark:{name} ark,t:out" for name in ("e2e", "unnormalized", "merged", "old")),
    *(
        f"nnet3-chain-copy-egs ark:{name} ark:out"
        for name in ("e2e.txt", "unnormalized.txt", "merged.txt", "old")
    ),
    "nnet3-chain-copy-egs --frame-shift=2 ark:merged ark:out",
    "nnet3-chain-copy-egs --left-context=2 ark:merged ark:out",
    "nnet3-chain-shuffle-egs --buffer-size=6 --srand=77 ark:chain ark:out",
    "nnet3-chain-merge-egs --minibatch-size=3 ark:e2e ark:out",
    "nnet3-chain-merge-egs --minibatch-size=1 ark:e2e ark:out",
    "nnet3-chain-merge-egs --minibatch-size=3,1:2 ark:unnormalized ark:out",
    "nnet3-chain-merge-egs --multilingual-eg --minibatch-size=2 scp:languages.scp ark:out",
    *(f"nnet3-copy-egs --frame={frame} ark:plain ark:out" for frame in ("0", "3", "4", "x", "random")),
    f"nnet3-copy-egs --frame=random --keep-proportion=2.5 --random --left-context=2 {_TABLES} "
    "ark:plain ark:out",
    "nnet3-copy-egs --frame=2 --right-context=1 --weights=ark:weights ark:dense ark:out",
    "nnet3-copy-egs --weights=ark:weights ark:dense ark:out",
    "nnet3-copy-egs --frame-shift=1 ark:plain-merged ark:out",
    *(
        f"nnet3-shuffle-egs --srand={n} {name} ark:out"
        for n in (0, -5)
        for name in ("ark:plain", "scp:plain.scp")
    ),
    "nnet3-shuffle-egs 'ark:cat plain dense |' ark:out",
    "nnet3-shuffle-egs --srand=2 ark:plain.txt ark:out",
    "nnet3-merge-egs --minibatch-size=8,1:3 --multilingual-eg ark:plain ark:out",
    "nnet3-merge-egs --minibatch-size=1:3 ark:dense ark:out",
    "nnet3-merge-egs --minibatch-size=3 ark:plain-merged ark:out",
]


def outcome(case, run):
    """Run a case beside the data. Return its status and, unless it failed, a digest of its outputs."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for path in DATA.iterdir():
            os.symlink(path, path.name)
        status = run(shlex.split(case))
        outputs = [(path.name, path.read_bytes()) for path in sorted(Path().glob("out*"))]
    if status not in (0, 1):
        return "255"
    return f"{status} {hashlib.sha256(repr(outputs).encode()).hexdigest()[:16]}"


def real(kaldi_bin):
    return lambda words: subprocess.run([kaldi_bin / words[0], *words[1:]], capture_output=True).returncode


def write_inputs(run):
    """Make the archives from seeded egs, each written by Kaldi."""
    from stoker.egs import write
    from tests.egs.corpus import chain_egs, plain_egs

    def kaldi(command):
        assert run(shlex.split(command)) == 0, command

    seeded = {
        "chain": chain_egs(13),
        "e2e": chain_egs(6, frames=(5,), end_to_end=True),
        "unnormalized": chain_egs(5, frames=(3,), normalized=False),
        "plain": plain_egs(14),
        "dense": plain_egs(5, dense=True),
    }
    for name, examples in seeded.items():
        copy = "nnet3-copy-egs" if name in ("plain", "dense") else "nnet3-chain-copy-egs"
        write("ark:seeded", examples)
        kaldi(f"{copy} ark:seeded ark,scp:{name},{name}.scp")
        kaldi(f"{copy} ark:seeded ark,t:{name}.txt")
    kaldi("nnet3-chain-merge-egs --minibatch-size=4 ark:chain ark:merged")
    kaldi("nnet3-chain-copy-egs ark:merged ark,t:merged.txt")
    kaldi("nnet3-merge-egs --minibatch-size=2 ark:plain ark:plain-merged")
    for name in ("seeded", "e2e.scp", "unnormalized.scp", "dense.scp", "dense.txt"):
        os.unlink(name)
    Path("weights").write_text("".join(f"eg{i:02} {(0.3, 1, 2.5)[i % 3]}\n" for i in range(14) if i != 2))
    Path("names").write_text("".join(f"eg{i:02} output-{i % 2}\n" for i in range(14) if i != 5))
    binary = [b"eg%02d \0B\4\0\0%c\x3f" % (i, 8 * i) for i in range(14)]
    Path("weights.ark").write_bytes(b"".join(binary))
    Path("weights.scp").write_text("".join(f"eg{i:02} weights.ark:{12 * i + 5}\n" for i in range(1, 14)))
    Path("places").write_text("eg01 out1\neg03 | cat > out3\n")
    Path("conf").write_text("# Loses:\n--frame-shift=2\n\n --keep_proportion=0.5  # Stays.\n")
    lines = Path("chain.scp").read_text().splitlines(keepends=True)
    queries = ("?lang=en ", "?a=b&lang=fr&c=d ")
    Path("languages.scp").write_text(
        "".join(line.replace(" ", queries[i % 2]) for i, line in enumerate(lines))
    )
    first, second, *_ = Path("e2e").read_bytes().split(b"</Nnet3ChainEg> ")
    end = b"</NnetChainSup> </Nnet3ChainEg> "
    old = (
        first.partition(b"<DW2>")[0],
        end,
        second.partition(b"<DW2>")[0],
        b"<DW> \1\5\0\0\0\xff\x80\0\7\xff",
        end,
    )
    Path("old").write_bytes(b"".join(old))


if __name__ == "__main__":
    from tests.conftest import PEERS

    with chdir(DATA):
        write_inputs(real(PEERS / "kaldi/bin"))
    RECORD.write_text(
        json.dumps({case: outcome(case, real(PEERS / "kaldi/bin")) for case in CASES}, indent=0) + "\n"
    )
