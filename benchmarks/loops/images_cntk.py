"""One shuffled sweep of images through CNTK's API, in CNTK or in stoker. This also runs under Python 3.6."""

from importlib import import_module


def sweep(package, path, mean, classes):
    io, transforms = import_module(package), import_module(package + ".transforms")
    steps = [
        transforms.crop(crop_type="randomside", side_ratio=0.875, jitter_type="uniratio"),
        transforms.scale(227, 227, 3, interpolations="linear"),
        transforms.mean(mean),
    ]
    streams = io.StreamDefs(
        features=io.StreamDef("image", transforms=steps), labels=io.StreamDef("label", classes)
    )
    source = io.MinibatchSource(io.ImageDeserializer(path, streams), max_sweeps=1)
    images = 0
    for minibatch in iter(lambda: source.next_minibatch(32), {}):
        images += minibatch[source.streams.features].num_samples
    return {"work": images}
