#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "lockstep/collectives/team.h"
#include "lockstep/fsdp/cuts/cut.h"

namespace lockstep::internal {

// Teammates that differ along one dimension of the mesh, and their collectives on plain tensors.
// Those know nothing of autograd, and take the runtime's Lock themselves.
class TeamAxis {
 public:
  // A tensor's part along the context may in turn be cut along the tensor axis.
  enum class Kind : std::uint8_t { kTensor, kContext };

  // Collective over the world, inside a meeting.
  TeamAxis(Runtime& runtime, Kind kind, std::vector<int> ranks);
  // Tensors may outlive their model, and its world. After this, a collective throws.
  void retire();

  Kind kind() const { return kind_; }
  const std::vector<int>& ranks() const { return ranks_; }
  int member() const { return member_; }
  int members() const { return static_cast<int>(ranks_.size()); }

  // A collective that has started. Nothing may read its result before finish().
  struct Pending {
    at::Tensor result{};
    Event done{};
    std::vector<at::Tensor> operands{};
  };
  at::Tensor finish(const Pending& pending) const;

  // These two may overwrite `terms` if it `is_spare`.
  Pending all_reduce(const at::Tensor& terms, bool is_spare);
  Pending reduce_scatter(const at::Tensor& terms, const Cut& cut, bool is_spare);
  // `size` is that of the whole dimension.
  at::Tensor all_gather(const at::Tensor& part, const Cut& cut, std::int64_t size);
  // From a part under one cut to that under another, of another dimension.
  at::Tensor recut(const at::Tensor& part, const Cut& from, std::int64_t size, const Cut& to);
  // By member, and contiguous. `whole` is a shape that all members know, for errors.
  Pending all_to_all(const std::vector<at::Tensor>& incoming,
                     const std::vector<at::Tensor>& outgoing, at::IntArrayRef whole);

  // Gives all members the first one's default random generators.
  void share_generators();

  // Tells the user, once, that an operator had no rule.
  void note_gathered_for(const std::string& name, std::int64_t bytes);

  // Whole tensors that were lately handed to operators on parts, by what they were made of.
  struct Shared {
    std::tuple<const void*, std::uint32_t, const void*, std::int64_t, std::int64_t> identity;
    at::Tensor source;
    at::Tensor whole;
    std::uint64_t turn = 0;  // Between the start and the end of its gradient's sum, or 0.
  };
  std::vector<Shared> lately_shared;

  bool scatters_sums = false;  // Sequence parallelism.
  // Given a tensor, the parameter that it is a view of, if the gradients' reduce sums that over
  // this axis.
  std::function<at::Tensor(const at::Tensor&)> reduced_parameter;

  std::int64_t collectives = 0;
  std::int64_t traffic_bytes = 0;
  std::map<std::string, std::int64_t> gathered_for;

 private:
  Runtime& runtime() const;
  Pending start(const char* collective, const at::Tensor& result, at::IntArrayRef whole,
                std::vector<at::Tensor> operands, Team::Collective task);
  // A row for each member's part, as long as the last one's, and those parts.
  std::vector<at::Tensor> parts_in(const at::Tensor& rows, at::IntArrayRef whole,
                                   const Cut& cut) const;
  at::Tensor rows_for(const at::Tensor& like, at::IntArrayRef whole, const Cut& cut) const;
  bool lies_in_rows(at::IntArrayRef whole, const Cut& cut) const;

  Runtime* runtime_;
  Kind kind_;
  std::vector<int> ranks_;
  std::unique_ptr<Team> team_;
  int member_;
};
using AxisRef = std::shared_ptr<TeamAxis>;

// While it lives, teammates' collectives are said to be for this operator.
class NamedOperator {
 public:
  explicit NamedOperator(std::string_view name);
  NamedOperator(const NamedOperator&) = delete;
  NamedOperator& operator=(const NamedOperator&) = delete;
  ~NamedOperator();

 private:
  std::string_view outer_;
};

}  // namespace lockstep::internal
