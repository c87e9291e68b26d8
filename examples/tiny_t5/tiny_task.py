"""Registers the T5 task `tiny_reverse`, which needs no download: reverse three number words.

Pass it to T5 with `--module_import=tiny_task`. It works with t5 0.6 and 0.9.
To train on text files, in a bucket for example, set the gin parameter `tiny_data.folder`.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import gin
import t5.data
import t5.evaluation.metrics
import tensorflow.compat.v1 as tf

WORDS = ["one", "two", "three", "four", "five", "six"]
PHRASES = list(itertools.permutations(WORDS, 3))
SPLITS = {"train": [p for p in PHRASES if p not in PHRASES[::15]], "validation": PHRASES[::15]}

# One piece for each word, after the three ids that T5 expects.
VOCABULARY_OPTIONS = (
    f"--model_type=word --vocab_size={len(WORDS) + 3} --pad_id=0 --eos_id=1 --unk_id=2 --bos_id=-1"
)


def vocabulary_file():
    """Returns the path of a SentencePiece model, which is trained on first use."""
    text = "".join(" ".join(phrase) + "\n" for phrase in PHRASES)
    recipe = zlib.crc32((VOCABULARY_OPTIONS + text).encode())
    model = Path(tempfile.gettempdir(), f"tiny_t5-{os.getuid()}-{recipe:08x}.model")
    if not model.exists():
        # Trained aside and renamed, so that a parallel run never reads half a file.
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "text").write_text(text)
            # In a process of its own, since the trainer can crash where TensorFlow is loaded.
            train = "import sentencepiece as s, sys; s.SentencePieceTrainer.Train(sys.argv[1])"
            options = f"--input=text --model_prefix=words {VOCABULARY_OPTIONS}"
            subprocess.run([sys.executable, "-c", train, options], cwd=scratch, check=True)
            Path(scratch, "words.model").replace(model)
    return str(model)


@gin.configurable
def tiny_vocabulary():
    return t5.data.SentencePieceVocabulary(vocabulary_file())


@gin.configurable
def tiny_data(folder=None, streamed=True):
    """Returns the training phrases: those above, or the lines of the .txt files in `folder`.

    Files are `streamed` one after another, or else read whole as each session starts.
    """
    if folder is None:
        return tf.data.Dataset.from_tensor_slices([" ".join(words) for words in SPLITS["train"]])
    files = sorted(tf.io.gfile.glob(f"{folder}/*.txt"))
    if not files:
        raise ValueError(f"{folder} has no .txt files. Each line of one is three number words.")
    if streamed:
        return tf.data.TextLineDataset(files)
    text = tf.strings.strip(tf.strings.join([tf.io.read_file(file) for file in files]))
    return tf.data.Dataset.from_tensor_slices(tf.strings.split([text], "\n").values)


def example(phrase):
    words = tf.strings.split([phrase]).values
    return {"inputs": phrase, "targets": tf.strings.reduce_join(words[::-1], separator=" ")}


def dataset(split, shuffle_files):
    del shuffle_files  # Their order does not matter.
    if split == "train":
        return tiny_data().map(example)
    phrases = [" ".join(words) for words in SPLITS[split]]
    return tf.data.Dataset.from_tensor_slices(phrases).map(example)


t5.data.TaskRegistry.add(
    "tiny_reverse",
    dataset_fn=dataset,
    splits=list(SPLITS),
    text_preprocessor=None,
    metric_fns=[t5.evaluation.metrics.sequence_accuracy],
    output_features=t5.data.Feature(tiny_vocabulary()),
)
