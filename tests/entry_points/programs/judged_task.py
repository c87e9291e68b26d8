"""Registers the task `judged`, with the vocabulary that VOCABULARY and EXTRA_IDS name."""

import os

import t5.data
import tiny_task

if os.environ["VOCABULARY"] == "bytes":
    vocabulary = t5.data.ByteVocabulary()
else:
    extra_ids = int(os.environ["EXTRA_IDS"])
    vocabulary = t5.data.SentencePieceVocabulary(os.environ["VOCABULARY"], extra_ids)
t5.data.TaskRegistry.add(
    "judged",
    dataset_fn=tiny_task.dataset,
    splits=["train"],
    text_preprocessor=None,
    metric_fns=[],
    output_features=t5.data.Feature(vocabulary),
)
