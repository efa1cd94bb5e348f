// A mixture of experts. A choice is one of a token's `top_k` experts. Choices are sorted by expert,
// so each expert's weights are read once, and a token's results are added in its own order.
#pragma once

#include <optional>

#include "stack.h"

namespace ISA {

// microengine_kernels/settings.py describes the fields.
struct Routing {
  int top_k;
  bool sigmoid;
  bool normalize;
  const float* scales;
  const float* choice_bias;
  int num_groups;
  int top_groups;
};

// This is one step's choices. A program's layers of experts use it one after another.
struct Choices {
  // This is an expert, and its part of the sorted choices.
  struct Group {
    int expert;
    Range places;
  };

  // These have an entry for each choice, at token * top_k + rank.
  std::vector<int> experts;
  std::vector<float> weights;
  std::vector<int> places;  // among the sorted choices

  std::vector<int> tokens;    // for each place
  std::vector<Group> groups;  // for each expert that was chosen
  Scratch inner;              // for each place, the expert's inner activations
  Scratch results;            // and its output

  // Returns one of the two scratches as rows of this width.
  static Rows rows(Scratch& scratch, int width) {
    const int stride = round_up(width, kRowPadding) + kLineFloats;
    return {.data = scratch.floats(), .width = width, .stride = stride};
  }
};

// Chooses each token's experts and weighs them. It overwrites the logits with the scores.
struct Route : RowOp {
  static constexpr float kTiny = 1e-20f;  // keeps a sum of sigmoids from being 0

  Rows logits;
  Routing routing;
  Choices& choices;

  Route(Rows logits, Routing routing, Choices& choices)
      : logits(logits), routing(routing), choices(choices) {}

  int num_rows() const override {
    return logits.count(*step);
  }

  void plan() override {
    const size_t count = std::max<size_t>(num_rows() * routing.top_k, choices.experts.size());
    choices.experts.resize(count);
    choices.weights.resize(count);
    choices.places.resize(count);
    choices.tokens.resize(count);
    RowOp::plan();
  }

  void run_row(int row) override {
    float* scores = logits[row];
    score(scores);
    std::vector<float> merits(logits.width);
    for (int expert = 0; expert < logits.width; expert++) {
      merits[expert] = scores[expert] + routing.choice_bias[expert];
    }
    if (routing.top_groups < routing.num_groups) {
      keep_best_groups(merits);
    }

    int* experts = &choices.experts[row * routing.top_k];
    float total = 0;
    for (int rank = 0; rank < routing.top_k; rank++) {
      experts[rank] = take_best(merits.data(), logits.width);
      total += scores[experts[rank]];
    }
    const float divisor = routing.normalize ? total + kTiny : 1;
    for (int rank = 0; rank < routing.top_k; rank++) {
      const int expert = experts[rank];
      choices.weights[row * routing.top_k + rank] =
          scores[expert] / divisor * routing.scales[expert];
    }
  }

 private:
  // Returns the index of the first of the highest values, and puts that one out of the running.
  // Even among NaNs it is a valid index.
  static int take_best(float* values, int count) {
    const int best = std::max_element(values, values + count) - values;
    values[best] = -kInfinity;
    return best;
  }

  // Turns a row of logits into scores, in place.
  void score(float* x) const {
    const int width = logits.width;
    if (routing.sigmoid) {
      for (int i = 0; i < width; i += kLanes) {
        store(x + i, sigmoid(load_first(x + i, width - i)));
      }
      return;
    }

    const float max = *std::max_element(x, x + width);
    WideSum totals;
    for_each_part(0, width, [&](int i, int part) {
      const Vec weights = exp_negative(load_first(x + i, width - i, -kInfinity) - max);
      store(x + i, weights);
      totals.parts[part] += weights;
    });
    const float total = totals.total();
    for (int i = 0; i < width; i += kLanes) {
      store(x + i, load(x + i) / total);
    }
  }

  // Puts the experts of all but the best groups out of the running.
  void keep_best_groups(std::vector<float>& merits) const {
    const int size = logits.width / routing.num_groups;
    std::vector<float> group_merits(routing.num_groups);
    std::vector<float> rest = merits;
    for (int group = 0; group < routing.num_groups; group++) {
      const int first = group * size;
      const float best = merits[first + take_best(&rest[first], size)];
      group_merits[group] = best + merits[first + take_best(&rest[first], size)];
    }

    std::vector<float> kept(logits.width, -kInfinity);
    for (int i = 0; i < routing.top_groups; i++) {
      const int first = take_best(group_merits.data(), routing.num_groups) * size;
      std::copy_n(&merits[first], size, &kept[first]);
    }
    merits = kept;
  }
};

// Sorts the choices by expert, in one task.
struct SortChoices : Op {
  const Route& route;

  explicit SortChoices(const Route& route) : route(route) {}

  void plan() override {
    num_tasks = route.num_rows() > 0;
  }

  void run(int /*task*/, int /*thread*/) override {
    Choices& choices = route.choices;
    const int top_k = route.routing.top_k;
    const int num_choices = route.num_rows() * top_k;
    std::vector<int> next_place(route.logits.width);
    for (int choice = 0; choice < num_choices; choice++) {
      next_place[choices.experts[choice]]++;
    }

    choices.groups.clear();
    int first = 0;
    for (int expert = 0; expert < route.logits.width; expert++) {
      const int count = next_place[expert];
      if (count) {
        choices.groups.push_back({.expert = expert, .places = {first, first + count}});
      }
      next_place[expert] = first;
      first += count;
    }

    for (int choice = 0; choice < num_choices; choice++) {
      const int place = next_place[choices.experts[choice]]++;
      choices.places[choice] = place;
      choices.tokens[place] = choice / top_k;
    }
  }
};

// These are the adapters of a stack of experts, at slot * experts + expert. `slots` may be null.
struct ExpertLoras {
  const LoraSlots* slots;
  const LoraRows& rows;  // the layer's own
};

// Multiplies each chosen expert's rows by one of its two matrices. The first reads the tokens of
// `in`, and the second reads what the first wrote.
struct MultiplyExperts : StackOp {
  // This is what one thread needs for the adapters of its task.
  struct LoraRoom {
    LoraRows rows;
    Scratch scratch;
  };

  const Route& route;
  bool is_first;
  Rows in;
  Norm norm;
  ExpertLoras loras;
  std::vector<LoraRoom> rooms;

  MultiplyExperts(const Route& route, bool is_first, std::vector<Matrix> matrices, Rows in,
                  Norm norm, Gate gate, ExpertLoras loras, Scratch& scratch)
      : StackOp(std::move(matrices), gate, scratch),
        route(route),
        is_first(is_first),
        in(in),
        norm(norm),
        loras(loras) {}

  // Tasks are counted before the choices are made, so there are enough for any choices.
  void plan() override {
    const int num_choices = route.num_rows() * route.routing.top_k;
    plan_for(std::min<int>(num_choices, matrices.size()));
    target().reserve(size_t(num_choices) * out().stride * sizeof(float));
    rooms.resize(loras.slots ? step->num_threads : 0);
  }

  void run(int task, int thread) override {
    Choices& choices = route.choices;
    if (task / num_ranges >= int(choices.groups.size())) {
      return;
    }
    const auto [expert, places] = choices.groups[task / num_ranges];
    const Rows inputs = is_first ? in : Choices::rows(choices.inner, matrices[0].inputs);

    const int num_blocks = ceil_div(places.size(), block_rows());
    for (int index = 0; index < num_blocks; index++) {
      const Range block = Range::part(places.size(), index, num_blocks);
      const int first = places.first + block.first;
      const auto source = [&](int row) {
        return inputs[input_row(first + row)];
      };
      std::optional<LoraTerms> terms;
      if (loras.slots) {
        terms.emplace(shrunk(inputs, expert, {first, first + block.size()}, rooms[thread]));
      }
      multiply(out().from(first), expert, block.size(), source, norm, task, thread,
               terms ? &*terms : nullptr);
      if (is_first && !matrices[0].gated) {
        activate(out().from(first), block.size(), panels_of(task));
      }
    }
  }

 private:
  int input_row(int place) const {
    return is_first ? route.choices.tokens[place] : place;
  }

  // Returns the adapters' terms for some places of one expert, ready to be expanded.
  LoraTerms shrunk(Rows inputs, int expert, Range places, LoraRoom& room) const {
    room.rows.slots.clear();
    room.rows.sources.clear();
    for (int place = places.first; place < places.end; place++) {
      const int slot = loras.rows.slots[route.choices.tokens[place]];
      room.rows.slots.push_back(slot * matrices.size() + expert);
      room.rows.sources.push_back(input_row(place));
    }
    room.rows.group();
    LoraTerms terms(inputs, norm, *loras.slots, room.rows, room.scratch);
    const int num_groups = terms.plan(/*num_threads=*/1);
    for (int group = 0; group < num_groups; group++) {
      terms.shrink(group, /*thread=*/0);
    }
    return terms;
  }

  // Makes each product of a matrix that is not gated its own gate.
  void activate(Rows products, int count, Range panels) const {
    for (int row = 0; row < count; row++) {
      for (int i = panels.first * kPanel; i < panels.end * kPanel; i += kLanes) {
        const Vec value = load(products[row] + i);
        store(products[row] + i, gate(value, value));
      }
    }
  }

  // Returns the scratch that this op writes to.
  Scratch& target() const {
    return is_first ? route.choices.inner : route.choices.results;
  }

  // Returns that scratch as rows.
  Rows out() const {
    return Choices::rows(target(), matrices[0].outputs);
  }
};

// Writes the weighted sum of each token's results, or adds it to the residual that is there.
struct CombineExperts : RowOp {
  Rows out;
  const Route& route;
  bool add_to_out;

  CombineExperts(Rows out, const Route& route, bool add_to_out)
      : out(out), route(route), add_to_out(add_to_out) {}

  int num_rows() const override {
    return route.num_rows();
  }

  void run_row(int row) override {
    const int top_k = route.routing.top_k;
    const int* places = &route.choices.places[row * top_k];
    const float* weights = &route.choices.weights[row * top_k];
    const Rows results = Choices::rows(route.choices.results, out.width);
    for (int i = 0; i < out.width; i += kLanes) {
      Vec sum{};
      for (int rank = 0; rank < top_k; rank++) {
        sum = mul_add(load(results[places[rank]] + i), splat(weights[rank]), sum);
      }
      store(out[row] + i, add_to_out ? load(out[row] + i) + sum : sum);
    }
  }
};

}  // namespace ISA
