// Linked into every program under --config=asan.

// libtorch's OpenMP runtime does not free all that it keeps for its threads.
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" const char* __lsan_default_suppressions() { return "leak:libomp.so\n"; }
