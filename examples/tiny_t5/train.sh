#!/usr/bin/env bash
# usage: examples/tiny_t5/train.sh MODEL_DIR [more flags for T5]
#
# Trains the tiny T5 with T5's own, unchanged program. Only the last --gin_file is ours.
# Run it in an environment with T5 and this package: . "$(scripts/env t5-0.9)/bin/activate"
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
model_dir=${1:?usage: train.sh MODEL_DIR [more flags for T5]}
shift

export PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH}
exec python -m t5.models.mesh_transformer_main \
  --model_dir="$model_dir" \
  --module_import=tiny_task \
  --gin_file="$here/tiny.gin" \
  --gin_file="$here/../../gin/staged_gcs.gin" \
  "$@"
