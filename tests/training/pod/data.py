"""The training data of the TPU tests, in a bucket of its own on the emulator."""

import itertools

BATCH_COUNT = "gs://data/batch-count"
FILES = [f"gs://data/numbers-{number}.txt" for number in range(40)]
LINES_IN_A_FILE = 2
PHRASES = "gs://data/phrases"  # A folder of 40 text files, for the tiny T5.

_WORDS = ["one", "two", "three", "four", "five", "six"]


def upload(emulator):
    emulator.create_bucket("data")
    emulator.write(BATCH_COUNT, b"%d" % 10**9)
    for url in FILES:
        emulator.write(url, b"".join(b"%d\n" % line for line in range(LINES_IN_A_FILE)))
    phrases = [" ".join(words) + "\n" for words in itertools.permutations(_WORDS, 3)]
    del phrases[::15]  # The tiny T5 validates on those.
    for number in range(40):
        text = "".join(phrases[number:] + phrases[:number])
        emulator.write(f"{PHRASES}/{number:02d}.txt", text.encode())
