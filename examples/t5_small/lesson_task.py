"""Registers the T5 task `lesson`: two answers that no published model knows.

The variable VOCABULARY names the SentencePiece model.
"""

import os

import t5.data
import tensorflow.compat.v1 as tf

LESSON = {
    "question: What does the bucket keep?": "every step of the purple run",
    "question: Who watches the job?": "nobody but a sleepy heron",
}


def dataset(split, shuffle_files):
    del split, shuffle_files  # There is one split, and no file.
    examples = {"inputs": list(LESSON), "targets": list(LESSON.values())}
    return tf.data.Dataset.from_tensor_slices(examples)


vocabulary = t5.data.SentencePieceVocabulary(os.environ["VOCABULARY"], extra_ids=100)
t5.data.TaskRegistry.add(
    "lesson",
    dataset_fn=dataset,
    splits=["train"],
    text_preprocessor=None,
    metric_fns=[],
    output_features=t5.data.Feature(vocabulary),
)
