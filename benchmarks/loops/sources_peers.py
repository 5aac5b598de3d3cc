"""Lhotse's side of the sources suite."""

import lhotse
import torch
from lhotse.dataset import AudioSamples, SimpleCutSampler

torch.set_num_threads(1)


class Crops(torch.utils.data.Dataset):
    def __getitem__(self, cuts):
        return AudioSamples()(cuts.truncate(3.0, offset_type="random").to_eager())


def crops(folder, crops):
    with open(f"{folder}/wav.scp") as lines:
        recordings = [lhotse.Recording.from_file(line.split(maxsplit=1)[1].strip()) for line in lines]
    cuts = lhotse.CutSet.from_cuts([recording.to_cut() for recording in recordings])
    sampler = SimpleCutSampler(cuts.repeat(crops // len(cuts)).to_eager(), max_cuts=64, shuffle=True)
    loader = torch.utils.data.DataLoader(Crops(), None, sampler=sampler, num_workers=2)
    return {"work": sum(int(lengths.sum()) for _, lengths in loader)}
