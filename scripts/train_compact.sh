#!/usr/bin/env bash
# Train the shipped model, and put it in engines/compact. Running again resumes.
#   scripts/train_compact.sh DATA [WORK [START]]
# DATA holds rsna/, non-hands/ and other-hands/, as engines/compact/MODEL_CARD.md describes them.
# START is `imagenet`, or the commit of a release whose model is trained further. The shipped
# weights come from the default, which is version 0.3.1. Further arguments go to every step.
set -euo pipefail
data=$(realpath "${1:?usage: scripts/train_compact.sh DATA [WORK [START]]}")
work=${2:-batchage-training}
start=${3:-9506af8}
checkout=$(dirname "$0")/..
shipped=$checkout/engines/compact
further=("${@:4}")

# glibc then keeps freed activations, instead of faulting them in again at every step.
export MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=4000000000

train() { batchage train "$1" "$data/rsna" --non-hands "$data/non-hands" "${@:2}" "${further[@]}"; }

# Every second film of the other hospital is left for testing.
mkdir -p "$work/start" "$work/other-hands"
printf '%s\n' "$data"/other-hands/*.jpg | awk 'NR % 2' | xargs -d '\n' ln -sft "$work/other-hands"
others=(--other-hands "$work/other-hands")

if [ "$start" = imagenet ]; then
  train keypoints -o "$work/start"
  from=()
  schedule=(--epochs 36)
else
  git -C "$checkout" archive "$start:engines/compact" | tar -x -C "$work/start"
  from=(--from "$work/start")
  schedule=(--epochs 14 --set stages.training.learning_rate=7e-4)
fi

train detector "${from[@]}" "${others[@]}" -o "$work/detector" \
  --steps 16000 --set detector.training.learning_rate=1.5e-3
train keypoints "${from[@]}" "${others[@]}" --teacher "$work/start" -o "$work/keypoints" \
  --steps 3500 --set keypoints.training.learning_rate=2e-3 --set keypoints.most_model_marked=5000

stages=(
  --keypoints "$work/keypoints" --detector "$work/detector" --crop-with "$work/start"
  --stage-source model_labelled --stages "$shipped/visible-stages.csv"
  --training-data "RSNA Pediatric Bone Age Challenge 2017 (Halabi et al., Radiology 2018; 290(2):498-503)"
  --licence "Research, education and other non-commercial use only; see MODEL_CARD.md"
)
# The trunks never see the stages of the large films, so the heads can be cross-validated on them.
train stages "${stages[@]}" "${from[@]}" "${schedule[@]}" --name compact-trunks -o "$work/trunks"
train stages "${stages[@]}" --from "$work/trunks/bundle" --heads-only --name compact -o "$work/heads" \
  --stages "$data/rsna/stages.csv" --stages "$shipped/thumb-stages.csv" \
  --set stages.polish.leniency=0.52 --epochs 3 --set stages.polish.training.learning_rate=3e-4
cp "$work"/heads/bundle/*.{json,npz,onnx,safetensors} "$shipped/"
