"""Make the files in `made_by_kaldi`: `python -m tests.kaldi.make_fixtures`, with Kaldi on PATH."""

import subprocess
import tempfile
from pathlib import Path

from tests.kaldi.writing import MADE_BY_KALDI, floats, matrices, write_table

TOPOLOGY = """<Topology>
<TopologyEntry> <ForPhones> 1 2 </ForPhones> <State> 0 {0} <Transition> 0 0.5 <Transition> 1 0.5 </State>
<State> 1 </State> </TopologyEntry>
<TopologyEntry> <ForPhones> 3 </ForPhones> <State> 0 {0} <Transition> 1 0.5 <Transition> 0 0.5 </State>
<State> 1 {1} <Transition> 1 0.2 <Transition> 0 0.3 <Transition> 2 0.5 </State> <State> 2 </State> </TopologyEntry>
</Topology>
"""
SCRIPT = """
for method in 2 3 5; do copy-feats --compress --compression-method=$method ark:$TMP/in.ark ark:-; done > mixed.ark
copy-feats ark:$TMP/in.ark ark:- >> mixed.ark
copy-feats ark:mixed.ark ark:mixed.decoded.ark
echo "utt 1 2 3 4 5 6 7 8 9" > $TMP/ids
for kind in gmm chain; do
  gmm-init-mono $TMP/$kind.topo 1 $TMP/$kind.mdl $TMP/tree
  copy-transition-model $TMP/$kind.mdl $kind.mdl
  copy-transition-model --binary=false $TMP/$kind.mdl $kind.txt.mdl
  ali-to-pdf $kind.mdl ark:$TMP/ids ark,t:$kind.pdfs
done
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        write_table(Path(name, "in.ark"), {key: floats(value) for key, value in matrices().items()})
        Path(name, "gmm.topo").write_text(TOPOLOGY.format("<PdfClass> 0", "<PdfClass> 1"))
        pairs = (f"<ForwardPdfClass> {i} <SelfLoopPdfClass> {i + 1}" for i in (0, 2))
        Path(name, "chain.topo").write_text(TOPOLOGY.format(*pairs))
        MADE_BY_KALDI.mkdir(exist_ok=True)
        subprocess.run(["bash", "-ec", f'TMP="$0"{SCRIPT}', name], cwd=MADE_BY_KALDI, check=True)
