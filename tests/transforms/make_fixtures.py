"""Write `fbank.npz` with the real Kaldi: python -m tests.transforms.make_fixtures KALDI_BIN"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.audio.making import write

FIXTURE = Path(__file__).with_name("fbank.npz")
# The samples, their rate, and the options of `Fbank` or, if so named, of `Mfcc`.
CASES = {
    "defaults": (3300, 16000, {}),
    "80": (3400, 16000, {"num_mel_bins": 80}),
    "hires": (1700, 8000, {"num_mel_bins": 40, "low_freq": 40, "high_freq": -200, "snip_edges": False}),
    "mirrored twice": (90, 16000, {"snip_edges": False}),
    "odd window": (3000, 22050, {"snip_edges": False, "window_type": "hamming", "use_energy": True}),
    "cd": (4000, 44100, {"window_type": "hanning", "high_freq": 9000, "preemphasis": 0}),
    "full fft": (2000, 16000, {"frame_length_ms": 32, "frame_shift_ms": 12.5, "window_type": "rectangular"}),
    "offset": (2000, 8000, {"remove_dc_offset": False, "window_type": "blackman", "frame_shift_ms": 30}),
    "htk": (1500, 8000, {"use_energy": True, "htk_compat": True, "raw_energy": False, "window_type": "sine"}),
    "mfcc": (3300, 16000, {}),
    "mfcc hires": (1700, 8000, {"num_mel_bins": 40, "num_ceps": 40, "high_freq": -200, "use_energy": False}),
    "mfcc htk": (1500, 8000, {"htk_compat": True, "use_energy": False, "cepstral_lifter": 0}),
    "mfcc floor": (1500, 8000, {"htk_compat": True, "energy_floor": 1e12, "snip_edges": False}),
}
RENAMED = {
    "frame_length_ms": "frame_length",
    "frame_shift_ms": "frame_shift",
    "preemphasis": "preemphasis_coefficient",
}


def flags(rate, options):
    return [
        f"--{RENAMED.get(name, name).replace('_', '-')}={str(value).lower()}"
        for name, value in {"dither": 0, "sample_frequency": rate, **options}.items()
    ]


def kaldi_features(kaldi_bin, path, rate, options, kind="fbank"):
    command = [Path(kaldi_bin, f"compute-{kind}-feats"), *flags(rate, options), "scp:-", "ark,t:-"]
    done = subprocess.run(command, input=f"a {path}\n", capture_output=True, text=True, check=True)
    return np.loadtxt(done.stdout.replace("]", "").splitlines()[1:], np.float32, ndmin=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path, results = Path(folder, "a.wav"), {}
        for name, (samples, rate, options) in CASES.items():
            write(path, samples, rate)
            kind = "mfcc" if name.startswith("mfcc") else "fbank"
            results[name] = kaldi_features(sys.argv[1], path, rate, options, kind)
    np.savez_compressed(FIXTURE, **results)
