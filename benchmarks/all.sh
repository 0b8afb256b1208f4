#!/usr/bin/env bash
# Prints every figure of docs/performance.md, and draws its plot. Run nothing beside it.
# It takes about an hour on two cores.
set -euo pipefail
cd "$(dirname "$0")/.."
large=HuggingFaceTB/SmolLM2-1.7B-Instruct

run() {
  printf '\n## %s\n\n' "$*"
  .venv/bin/python "benchmarks/$1" "${@:2}"
}

run compare.py --bits 16 8 --plot docs/speed.svg
run compare.py --model $large --bits 8 4
run compare.py --model $large --gguf Q8_0 Q4_K_M --restarts 0
run over_http.py --rounds 12
run hybrid_decode.py
run neighbour.py
run core_time.py
openvino=(--platform openvino --peers "OpenVINO GenAI" --bits 8 --workloads single batch --restarts 0)
run compare.py "${openvino[@]}"
run compare.py "${openvino[@]}" --model $large
if grep -qE 'avx512_bf16|amx_bf16' /proc/cpuinfo; then
  run compare.py "${openvino[@]}" --dtype bfloat16
  run compare.py "${openvino[@]}" --model $large --dtype bfloat16
fi
run compare.py --platform cpu --peers transformers --bits 32 --workloads single batch --restarts 0
run embedding.py --batch-size 8
run lora.py
run lora.py --quantization int8
run image_gaps.py native
run perplexity.py
run perplexity.py --platform openvino --modes int8-cache int8 int4
run perplexity.py --model $large --modes int8 int4 llama.cpp
run perplexity.py --model $large --gguf Q8_0 Q4_K_M
