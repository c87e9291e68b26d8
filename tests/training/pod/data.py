"""The training data of the TPU tests, in a bucket of its own on the emulator."""

BATCH_COUNT = "gs://data/batch-count"
FILES = [f"gs://data/numbers-{number}.txt" for number in range(40)]
LINES_IN_A_FILE = 2


def upload(emulator):
    emulator.create_bucket("data")
    emulator.write(BATCH_COUNT, b"%d" % 10**9)
    for url in FILES:
        emulator.write(url, b"".join(b"%d\n" % line for line in range(LINES_IN_A_FILE)))
