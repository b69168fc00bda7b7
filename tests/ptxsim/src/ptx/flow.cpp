// The two facts that come from a kernel's control-flow graph: the order in which diverged lanes run, and which
// registers can be read before they are written.
#include <algorithm>

#include "ptx/kernel.h"

namespace ptxsim {
namespace {

struct BasicBlock {
  size_t begin = 0, end = 0;
  std::vector<size_t> successors;  // The later one first.
  bool visited = false;
  std::vector<u64> live;  // A bit for each register whose value on entry may be read.
};

std::vector<BasicBlock> basicBlocks(const std::vector<Instruction>& code) {
  std::vector<bool> starts(code.size() + 1);
  starts[0] = true;
  for (size_t pc = 0; pc < code.size(); ++pc) {
    if (code[pc].target >= 0) starts[code[pc].target] = true;
    if (code[pc].target >= 0 || !code[pc].falls_through) starts[pc + 1] = true;
  }
  std::vector<BasicBlock> blocks;
  std::vector<size_t> block_of(code.size());
  for (size_t pc = 0; pc < code.size(); ++pc) {
    if (starts[pc]) blocks.emplace_back().begin = pc;
    blocks.back().end = pc + 1;
    block_of[pc] = blocks.size() - 1;
  }
  for (BasicBlock& block : blocks) {
    const Instruction& last = code[block.end - 1];
    std::vector<size_t>& next = block.successors;
    if (last.target >= 0) next.push_back(block_of[last.target]);
    if (last.falls_through || last.guard.word != 0) next.push_back(block_of[block.end]);
    if (next.size() == 2 && next[0] < next[1]) std::swap(next[0], next[1]);
  }
  return blocks;
}

// Going to the later successor first puts a loop's exit after its body, once the order is reversed.
void postorder(std::vector<BasicBlock>& blocks, size_t index, std::vector<BasicBlock*>& order) {
  if (blocks[index].visited) return;
  blocks[index].visited = true;
  for (const size_t successor : blocks[index].successors) postorder(blocks, successor, order);
  order.push_back(&blocks[index]);
}

// Returns whether the block's live set grew.
bool updateLiveness(const Kernel& kernel, const std::vector<BasicBlock>& blocks, BasicBlock& block) {
  std::vector<u64> live(block.live.size());
  for (const size_t successor : block.successors) {
    for (size_t i = 0; i < live.size(); ++i) live[i] |= blocks[successor].live[i];
  }
  for (size_t pc = block.end; pc-- > block.begin;) {
    const Instruction& instruction = kernel.code[pc];
    const Use* begin = kernel.uses.data() + instruction.first_use;
    const Use* end = kernel.uses.data() + instruction.end_use;
    for (const Use* use = begin; use != end && instruction.guard.word == 0; ++use) {
      if (use->writes) live[use->id / 64] &= ~(u64{1} << use->id % 64);
    }
    for (const Use* use = begin; use != end; ++use) {
      if (!use->writes) live[use->id / 64] |= u64{1} << use->id % 64;
    }
  }
  block.live.swap(live);
  return block.live != live;
}

}  // namespace

void analyseFlow(Kernel& kernel) {
  std::vector<BasicBlock> blocks = basicBlocks(kernel.code);
  std::vector<BasicBlock*> order;
  postorder(blocks, 0, order);

  u32 rank = 0;
  for (auto block = order.rbegin(); block != order.rend(); ++block) {
    for (size_t pc = (*block)->begin; pc < (*block)->end; ++pc) kernel.code[pc].rank = rank++;
  }

  for (BasicBlock* block : order) block->live.resize(kernel.registers.size() / 64 + 1);
  for (bool grew = true; grew;) {
    grew = false;
    for (BasicBlock* block : order) grew |= updateLiveness(kernel, blocks, *block);
  }
  for (size_t id = 0; id < kernel.registers.size(); ++id) {
    if ((blocks[0].live[id / 64] >> id % 64 & 1) != 0) kernel.read_unwritten.push_back(kernel.registers[id]);
  }
}

}  // namespace ptxsim
