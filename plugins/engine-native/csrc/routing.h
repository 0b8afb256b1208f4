// Which experts the tokens of a micro-batch chose. A pair of a token and an expert is a row, and
// the rows are sorted by expert, so that each chosen expert is read once and no other at all.
#pragma once

#include <span>
#include <vector>

namespace native {

class Routing {
 public:
  static constexpr int kNone = -1;

  // The rows of one expert.
  struct Group {
    int expert;
    int first_row;
    int rows;
  };

  Routing(int max_tokens, int max_choices);

  // Records the experts whose weights are not zero, and copies those weights to `chosen`. Threads
  // may do so for different tokens at once.
  void choose(int token, std::span<const float> weights, std::span<float> chosen);
  // Lays the rows out, once all tokens have chosen.
  void sort(int tokens, int experts);

  int rows() const { return static_cast<int>(pairs_.size()); }
  std::span<const Group> groups() const { return groups_; }
  const Group& group_of(int row) const { return groups_[pairs_[row].group]; }
  int token_of(int row) const { return pairs_[row].token; }
  // kNone if the token made fewer choices.
  int row_of(int token, int choice) const { return choices_[(token * max_choices_) + choice].row; }

 private:
  struct Choice {
    int expert = kNone;
    int row = kNone;
  };

  struct Pair {
    int token;
    int group;
  };

  int max_choices_;
  std::vector<Choice> choices_;
  std::vector<Pair> pairs_;
  std::vector<Group> groups_;
};

}  // namespace native
