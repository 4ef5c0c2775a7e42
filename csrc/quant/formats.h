// The weight formats. Each is a struct of traits:
//
//   kName          as `--weights` takes it, or as GGUF names the type
//   kSpan          the inputs that are packed together: from kBlock to kLongestSpan
//   kPlaneCount, kSliceBytes, kScaleBytes, kStoredBytes, kFromFloats      as in Gemm
//   Activations    the activation format that it multiplies
//   Storage        gives pack_span, which writes a panel's span from floats, and unpack_span, which
//                  reads one output's span back
//   repack         writes a panel, from a GGUF file's rows
//   unpack_header  a panel's scales for one span, as tiles read them: kSpanScales lines for each
//                  span of activations
//   expand         some blocks of kTilePanels, as wide tiles read them

// Each group builds on those above it.
#include "activations.h"
#include "floats.h"
#include "levels.h"

#include "gguf_storage.h"
#include "rotation.h"

#include "blocks.h"
#include "gguf_blocks.h"
#include "quantiser.h"
#include "spans.h"

#include "k_quants.h"
#include "rotated.h"

#include "codebooks.h"

template <class Set, class... Formats> constexpr Gemm kGemmsOf[] = {GemmOf<Formats, Set>::gemm()...};

// `Set` gives the tiles, and says whether they sum in halves.
template <class Set, bool H = Set::kHalves> constexpr auto& kGemms =
    kGemmsOf<Set, F32, F16, Bf16, RotatedFormat<8, H>, RotatedFormat<6, H>, RotatedFormat<5, H>, RotatedFormat<4, H>,
             BlockFormat<Q8_0, H>, BlockFormat<Q4_0, H>, BlockFormat<Q4_1, H>, BlockFormat<Q5_0, H>, BlockFormat<Q5_1, H>,
             BlockFormat<Iq4Nl, H>, BlockFormat<Iq4Xs, H>, BlockFormat<Mxfp4, H>, SpanFormat<Q2K, H>, SpanFormat<Q3K, H>,
             SpanFormat<Q4K, H>, SpanFormat<Q5K, H>, SpanFormat<Q6K, H>, SpanFormat<Iq3SCodes, H>, SpanFormat<Iq3XxsCodes, H>,
             SpanFormat<Iq2Codes, H>, SpanFormat<Iq1Codes, H>, SplitBlockFormat<Nvfp4Codes, H>>;
