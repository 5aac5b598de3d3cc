"""Train a frame classifier with JAX, compiling its step only a few times.

    python examples/train_jax.py

`jax.jit` compiles anew for each shape. `pad_to_multiple` leaves few lengths, and `pad_rows` gives each of them
one number of rows: records of up to 400 frames in multiples of 64 make at most 7 shapes, however long it runs.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import stoker as st

BINS, CLASSES, LONGEST, MULTIPLE = 20, 10, 400, 64


def made_up_corpus(records):
    """Stands in for `st.join(feats=st.read_kaldi(...), labels=st.read_kaldi(...))`."""
    rng = np.random.default_rng(0)
    labels = [rng.integers(CLASSES, size=length) for length in rng.integers(20, LONGEST + 1, records)]
    feats = [np.float32(3 * np.eye(BINS)[each] + rng.normal(size=(len(each), BINS))) for each in labels]
    return st.from_arrays(feats=feats, labels=labels)


def mean_loss(weights, feats, labels):
    wanted = jax.nn.one_hot(labels, CLASSES)  # All 0 for the padding, which is -100.
    return -(wanted * jax.nn.log_softmax(feats @ weights)).sum() / jnp.maximum(wanted.sum(), 1)


def train(epochs):
    """Return the mean loss of each epoch, and the shapes for which the step was compiled."""
    packer = st.Buckets(max_frames=4000, pad_to_multiple=MULTIPLE, pad_rows=True)
    reader = st.Reader(made_up_corpus(500), packer, to="jax")
    weights, history, compiled = jnp.zeros((BINS, CLASSES)), [], []

    @jax.jit
    def step(weights, feats, labels):
        compiled.append(feats.shape)  # Python code runs only when JAX traces the function.
        loss, gradient = jax.value_and_grad(mean_loss)(weights, feats, labels)
        return weights - 0.1 * gradient, loss

    for epoch in range(epochs):
        losses = []
        for batch in reader:
            weights, loss = step(weights, batch["feats"].data, batch["labels"].data)
            losses.append(loss)
        history.append(float(np.mean(losses)))
        print(
            f"epoch {epoch}: loss {history[-1]:.3f}, {len(losses)} steps, {len(compiled)} compilations so far"
        )
    return history, compiled


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=5)
    train(parser.parse_args().epochs)
