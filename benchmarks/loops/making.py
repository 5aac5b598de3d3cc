"""One epoch of chunks from the tables in the working directory."""

import stoker as st

corpus = st.join(feats=st.read_kaldi("ark:cm.ark"), targets=st.read_kaldi("ark:hard.ark"))
reader = st.Reader(corpus.chunks([150, 110, 90], left=19, right=14), st.Sequences(64))
print(sum(len(batch["feats"].data) for batch in reader), "chunks")
