"""Sweeps through `cntk.io` or `stoker.cntk`, whichever `module` names. This file also runs on Python 3.6."""

import importlib

STATES = 132  # CNTK makes truncated labels dense, so thousands of states would be all that is timed.


def speech(module, folder, size, threads=None, **options):
    io = importlib.import_module(module)
    features = io.StreamDefs(features=io.StreamDef(shape=40, context=(5, 5), scp=folder + "/feats.scp"))
    labels = io.StreamDefs(labels=io.StreamDef(shape=STATES, mlf=folder + "/labels.mlf"))
    deserializers = [io.HTKFeatureDeserializer(features), io.HTKMLFDeserializer(folder + "/states", labels)]
    source = io.MinibatchSource(deserializers, max_sweeps=1, multithreaded_deserializer=threads, **options)
    counted = source["features"]
    return {"work": sum(each[counted].num_samples for each in iter(lambda: source.next_minibatch(size), {}))}
