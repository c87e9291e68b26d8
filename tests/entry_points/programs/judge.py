"""usage: judge.py FOLDER ANSWERS.npz | FOLDER TEXT...

Runs in the environment of transformers. Prints as JSON what it makes of an exported folder: how
near it comes to mesh's answers, or what it generates for the texts.
"""

import json
import sys

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

folder, *asked = sys.argv[1:]
model, loading = AutoModelForSeq2SeqLM.from_pretrained(
    folder, dtype=torch.float32, output_loading_info=True
)
tokenizer = AutoTokenizer.from_pretrained(folder)
report = {"model": type(model).__name__, "faults": [str(k) for v in loading.values() for k in v]}
if asked[0].endswith(".npz"):
    mesh = np.load(asked[0])
    inputs, targets = (torch.tensor(mesh[key]).long() for key in ("inputs", "targets"))
    logits = model(input_ids=inputs, labels=targets).logits.detach().numpy()
    report["error"] = float(abs(logits - mesh["logits"]).max() / mesh["logits"].std())
    report["mesh_ids"] = json.loads(str(mesh["ids"]))
    report["ids"] = {text: tokenizer(text).input_ids for text in report["mesh_ids"]}
    report["decoded"] = tokenizer.decode(tokenizer("one two").input_ids, skip_special_tokens=True)
else:
    generated = model.generate(**tokenizer(asked, padding=True, return_tensors="pt"))
    report["texts"] = tokenizer.batch_decode(generated, skip_special_tokens=True)
print(json.dumps(report))
