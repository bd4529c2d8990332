// Stops a compiler whose options would give our source another meaning. They may come from a
// wrapper script, a specs file or a variable, where no flag of ours can override them.

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || \
    defined(__RECIPROCAL_MATH__) || defined(__NO_SIGNED_ZEROS__) || __FLT_EVAL_METHOD__ == 1 || \
    __FLT_EVAL_METHOD__ == 2 || __FLT_EVAL_METHOD__ < 0
#error "its options relax the rules of floating-point arithmetic"
#endif

namespace dialect {
struct Padded { char small; long long large; };
enum Few { ONE };
static_assert(sizeof(1.0) == 8 && sizeof(void*) == sizeof(long long) && sizeof(Padded) == 16 &&
                  sizeof(Few) == 4,
              "its options change the sizes of types");
}
