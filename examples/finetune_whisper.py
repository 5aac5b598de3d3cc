"""Fine-tune Whisper from Parquet, in batches by duration, with Hugging Face's trainer.

    apt-get install asterisk-core-sounds-en asterisk-core-sounds-en-wav
    pip install '.[audio,huggingface,parquet]'
    python examples/finetune_whisper.py whisper-run

That writes Asterisk's telephone prompts as Parquet, and prints the word error rate on held-out prompts before
and after training. Run it again after an interruption, or under torchrun: it goes on from its last checkpoint.
`--parquet` takes your own files, with the columns `audio` and `text`.
"""

import argparse
import gzip
import re
from pathlib import Path

import numpy as np
import transformers
from transformers.trainer_utils import get_last_checkpoint

import stoker as st
from stoker.transforms import Resample, Tokenize, WhisperMel

SPOKEN_PROMPT = r"^([\w/-]+): *([^\d\[(<\n]+)$"  # A name and its words, with no digits, tones or remarks.


def write_prompts(path):
    with gzip.open("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz", "rt") as file:
        texts = dict(re.findall(SPOKEN_PROMPT, file.read(), re.MULTILINE))
    files = {name: Path("/usr/share/asterisk/sounds/en", f"{name}.wav") for name in texts}
    names = [name for name in texts if files[name].exists()]
    audio = st.read_audio([files[name] for name in names])
    st.convert(st.join(audio, st.from_arrays(text=[texts[name] for name in names], ids=audio.ids)), path)


def word_errors(reference, hypothesis):
    """Return the edit distance in words, without case or punctuation, and the words in the reference."""
    wanted, got = (re.findall(r"[\w']+", text.lower()) for text in (reference, hypothesis))
    row = list(range(len(got) + 1))
    for i, word in enumerate(wanted, 1):
        above, row = row, [i]
        for j, other in enumerate(got):
            row.append(min(above[j] + (word != other), above[j + 1] + 1, row[j] + 1))
    return row[-1], len(wanted)


def main(folder, parquet, name, epochs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, language="en", task="transcribe")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    model.generation_config.update(language="en", task="transcribe", forced_decoder_ids=None)
    model.freeze_encoder()  # Quick enough for a processor.
    args = transformers.Seq2SeqTrainingArguments(
        folder,
        num_train_epochs=epochs,
        learning_rate=5e-5,
        warmup_steps=5,
        logging_steps=10,
        save_steps=20,
        save_total_limit=1,
        predict_with_generate=True,
        generation_max_length=100,
    )
    with args.main_process_first():
        if parquet is None and not (parquet := folder / "prompts.parquet").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_prompts(parquet)

    def reader(source, **options):
        source = source.transform(
            audio=[Resample(16_000), WhisperMel(model.config.num_mel_bins)],
            text=Tokenize(lambda text: tokenizer.encode(text)[1:]),  # The model adds the first token.
        )
        return st.Reader(source, st.Buckets(by="audio", max_seconds=240), **options)  # Whisper pads to 30 s.

    def collate(batch):
        return {"input_features": batch["audio"].data.transpose(1, 2), "labels": batch["text"].data}

    def metrics(prediction):
        texts = [
            tokenizer.batch_decode(
                np.where(tokens < 0, tokenizer.pad_token_id, tokens), skip_special_tokens=True
            )
            for tokens in (prediction.label_ids, prediction.predictions)
        ]
        errors, words = np.sum([*map(word_errors, *texts)], axis=0)
        return {"wer": 100 * errors / words}

    corpus = st.read_parquet(parquet, ["audio", "text"]).filter(max_seconds=30)
    train, held_out = corpus.split(0.15, by="text")
    trainer = st.huggingface.Seq2SeqTrainer(
        model, args, collate, reader(train), reader(held_out, shuffle=False), compute_metrics=metrics
    )
    before = trainer.evaluate()["eval_wer"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
    after = trainer.evaluate()["eval_wer"]
    if trainer.is_world_process_zero():
        print(f"word error rate on {len(held_out)} held-out records: {before:.1f}% -> {after:.1f}%")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="for the checkpoints")
    parser.add_argument("--parquet")
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--epochs", type=float, default=1)
    options = parser.parse_args()
    main(options.folder, options.parquet, options.model, options.epochs)
