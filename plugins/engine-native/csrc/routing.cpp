#include "routing.h"

#include <algorithm>
#include <cmath>

namespace native {

Routing::Routing(int max_tokens, int max_choices)
    : max_choices_(max_choices), choices_(static_cast<std::size_t>(max_tokens) * max_choices) {}

void Routing::choose(int token, std::span<const float> weights, std::span<float> chosen) {
  const auto choices = std::span(choices_).subspan(token * max_choices_, max_choices_);
  std::ranges::fill(choices, Choice{});
  std::size_t count = 0;
  for (int expert = 0; expert < std::ssize(weights); ++expert) {
    if (weights[expert] == 0) continue;
    if (count < chosen.size()) {
      choices[count].expert = expert;
      chosen[count++] = weights[expert];
    } else if (std::isnan(weights[expert])) {
      chosen[0] = weights[expert];  // Propagates NaN from any expert.
    }
  }
}

void Routing::sort(int tokens, int experts) {
  const auto choices = std::span(choices_).first(tokens * max_choices_);
  std::vector<int> tokens_of_expert(experts);
  for (Choice& choice : choices) {
    // For now, the row within its group.
    if (choice.expert != kNone) choice.row = tokens_of_expert[choice.expert]++;
  }

  groups_.clear();
  std::vector<int> group_of_expert(experts);
  int rows = 0;
  for (int expert = 0; expert < experts; ++expert) {
    if (tokens_of_expert[expert] == 0) continue;
    group_of_expert[expert] = static_cast<int>(groups_.size());
    groups_.push_back({.expert = expert, .first_row = rows, .rows = tokens_of_expert[expert]});
    rows += tokens_of_expert[expert];
  }

  pairs_.resize(rows);
  for (int index = 0; index < std::ssize(choices); ++index) {
    Choice& choice = choices[index];
    if (choice.expert == kNone) continue;
    const int group = group_of_expert[choice.expert];
    choice.row += groups_[group].first_row;
    pairs_[choice.row] = {.token = index / max_choices_, .group = group};
  }
}

}  // namespace native
