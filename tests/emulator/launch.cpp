// Runs a kernel's threads one at a time. Where they wait for each other, each has its own stack.
#include <stdint.h>
#include <string.h>
#include <xmmintrin.h>

struct dim3 { unsigned x, y, z; };
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, DONE, STATES };

constexpr unsigned MOST_THREADS = 1024, MOST_SHARED = 48 << 10, STACK = (32 << 10) + 64, GUARD = 4096;
constexpr unsigned FLUSH_SUBNORMALS = 0x8040;  // MXCSR's bits for results and for operands
constexpr char UNSET = 0x55;

alignas(16) static char stacks[MOST_THREADS][STACK], shared[GUARD + MOST_SHARED + GUARD];
static void *scheduler, *suspended[MOST_THREADS], **arguments;
static void (*kernel)(void**);
static State states[MOST_THREADS];
static unsigned running, seed;

extern "C" {
dim3 threadIdx, blockIdx, blockDim, gridDim;
char* dynamic_shared = shared + GUARD;
uint64_t shuffled[MOST_THREADS];
const char* fault;

// Saves the six registers that a call must keep. `swapcontext` would make a system call each time.
void change_stack(void** from, void* to);
asm(R"(.text
.hidden change_stack
.globl change_stack
change_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

static void pause(State state) {
  states[running] = state;
  change_stack(&suspended[running], scheduler);
}
void wait_for_warp() { pause(AT_WARP_BARRIER); }
void wait_for_block() { pause(AT_BLOCK_BARRIER); }

static void run_thread() {
  kernel(arguments);
  pause(DONE);
}

// Visits 0 to count - 1, from a random start and in a random direction.
#define IN_ANY_ORDER(at, count)                                                                     \
  for (unsigned turn = 0, dice = (seed = seed * 1664525 + 1013904223) >> 8, at;                     \
       at = (dice / 2 % (count) + (dice & 1 ? turn : (count) - turn)) % (count), turn < (count); turn++)

static void become(unsigned thread) {
  running = thread;
  threadIdx = {thread % blockDim.x, thread / blockDim.x, 0};
}

static void run_in_step(unsigned threads) {
  for (unsigned thread = 0; thread < threads; thread++) {
    void** top = (void**)(stacks[thread] + STACK);
    top[-2] = (void*)run_thread;  // where `change_stack` returns to, above its six registers
    suspended[thread] = top - 8;
    states[thread] = READY;
  }
  for (;;) {
    unsigned counts[STATES] = {};
    IN_ANY_ORDER(thread, threads) {
      if (states[thread] <= AT_WARP_BARRIER) {
        become(thread);
        change_stack(&scheduler, suspended[thread]);
      }
      counts[states[thread]]++;
    }
    if (counts[DONE] == threads) return;
    if (counts[AT_WARP_BARRIER]) continue;
    if (counts[DONE]) fault = "only some threads reached a barrier";
    for (unsigned thread = 0; thread < threads; thread++)
      if (states[thread] == AT_BLOCK_BARRIER) states[thread] = READY;
  }
}

static bool untouched(const char* guard) { return guard[0] == UNSET && !memcmp(guard, guard + 1, GUARD - 1); }

const char* launch(void (*entry)(void**), bool threads_wait, unsigned blocks, unsigned block_x, unsigned block_y,
                   unsigned shared_bytes, void** given) {
  kernel = entry, arguments = given, fault = nullptr;
  gridDim = {blocks, 1, 1}, blockDim = {block_x, block_y, 1};
  const unsigned threads = block_x * block_y, mode = _mm_getcsr();
  _mm_setcsr(mode | FLUSH_SUBNORMALS);
  IN_ANY_ORDER(block, blocks) {
    blockIdx = {block, 0, 0};
    if (threads_wait) {
      memset(shared, UNSET, GUARD + shared_bytes + GUARD);
      run_in_step(threads);
      if (!untouched(shared) || !untouched(dynamic_shared + shared_bytes)) fault = "it wrote outside its shared memory";
    } else {
      IN_ANY_ORDER(thread, threads) become(thread), kernel(arguments);
    }
  }
  _mm_setcsr(mode);
  return fault;
}
}
