// The LoRA adapters of one linear layer. A batch may mix several.
#pragma once

#include <span>
#include <vector>

#include "backend.h"
#include "micro_batch.h"

namespace native {

// As `engine.contract.LoraMatrices`. A rank of 0 adds nothing.
struct LoraMatrices {
  int rank = 0;
  const float* a = nullptr;
  const float* b = nullptr;
};

class LoraTarget {
 public:
  // `outputs` are the widths of the result's parts. Adapters are kept in that `type`.
  LoraTarget(int inputs, std::vector<int> outputs, FloatType type, int slots);
  LoraTarget(const LoraTarget&) = delete;
  LoraTarget& operator=(const LoraTarget&) = delete;

  int inputs() const { return inputs_; }
  const std::vector<int>& outputs() const { return outputs_; }
  int slots() const { return static_cast<int>(adapters_.size()); }

  // Copies an entry for each part, or empties the slot if there is none.
  void load(Backend& backend, int slot, std::span<const LoraMatrices> parts);
  // Adds to those rows of `y` that the groups name. `shrunk` is scratch memory for `x @ a.T`.
  void add(Backend& backend, std::span<const LoraGroup> groups, Rows x, Rows y,
           Scratch& shrunk) const;

 private:
  struct Part {
    LoraPanels b;
    int first_rank;
    int first_output;
  };

  // All parts' `a` are one matrix, which fills its panels better.
  struct Adapter {
    LoraPanels a;
    std::vector<Part> parts;
    Scratch memory;
  };

  int inputs_;
  std::vector<int> outputs_;
  FloatType type_;
  std::vector<Adapter> adapters_;
};

}  // namespace native
