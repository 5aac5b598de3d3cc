"""Making egs: `getting` cuts utterances into egs, and `normalizing` adds the normalization graph's costs."""
