import stoker as st


def batches(path):
    egs = st.read_egs(f"ark:{path}", frame_shifts=(0, 1, 2))
    count = arcs = 0
    for batch in st.Reader(egs, st.Sequences(64)):
        count += len(batch["input"].data)
        arcs += len(batch["output"].data.pdfs)
    return {"egs": count, "arcs": arcs}
