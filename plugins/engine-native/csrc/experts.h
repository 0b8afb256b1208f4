// A mixture of gated MLPs. Only the experts that some token chose are read.
#pragma once

#include "backend.h"

namespace native {

// As `engine.contract.ExpertOps.experts`. Each matrix is the first of `count`, end to end.
struct Experts {
  Matrix gate_up;
  Matrix down;
  int count = 0;
  int top_k = 0;
  bool renormalize = false;
  Activation activation = Activation::silu;
};

struct ExpertScratch {
  Scratch input;
  Scratch output;
};

void mix_experts(Backend& backend, const Experts& experts, int tokens, Rows x, Rows router_logits,
                 Rows out, ExpertScratch& scratch);

}  // namespace native
