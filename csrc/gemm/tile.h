// A tile adds some stripes' products to the sums of a few rows and a few panels, which stay in registers.
//
//                              panel 0     panel 1
//                            ┌───────────┬───────────┐
//                    a stripe│  weights  │  weights  │   a lane of a vector owns one output
//                   of inputs│           │           │
//                            └───────────┴───────────┘
//           a stripe of inputs
//    row 0 [ activations ]    [ sums    ] [ sums    ]    each activation is broadcast to all lanes
//    row 1 [ activations ]    [ sums    ] [ sums    ]
//
// A narrow tile has kTilePanels, and unpacks weights and scales as it reads them. A wide one has kWidePanels, and reads
// one stripe that was expanded for many rows. Both do the same arithmetic for an output, so shapes are chosen for speed.
// A core that shares its front end with another hyperthread is bound by instructions issued, and not by multiplies.
// Hence the width: on AVX-512, 4 panels by 6 rows take 10 loads for 24 products, where 2 by 12 take 14.

// The most lines of unpacked scales in a panel's stripe.
constexpr int kStripeScales = 26;

// The generator in x86/ knows the order of these members.
struct Tile {
    const void* weights;  // the first slice in the first plane or, if wide, [quad, or input of floats][panel]
    size_t plane_bytes;
    // Where to prefetch in each plane, and how that moves with each 8 inputs. Without it, loads wait
    // behind the arithmetic and the two do not overlap. A narrow tile adds a distance of its own.
    uintptr_t ahead;
    size_t ahead_step;
    const void* scales;     // the first header, which the tile moves on, or if wide [panel][span][kSpanScales]
    const uint8_t* inputs;  // [stripe][row][span]
    Lanes* sums;            // [row][panel]
    size_t spans;           // of activations
    size_t stripe_stride;
    alignas(128) Quads scratch[1 + 4 * kTileRows + kTilePanels * kStripeScales];
};

constexpr int kTallestTile = 12;

struct TileHeights {
    int tallest;                           // or 0 if there are no such tiles
    void (*by_rows[kTallestTile])(Tile&);  // from 1 row. Of wide tiles there are only the two tallest
};

struct Tiles {
    TileHeights narrow, wide;
};

// One row's stripe of activations. It is whole cache lines, since threads prepare neighbouring rows.
template <class Activations, class Span = typename Activations::Span> constexpr size_t kStripeBytes =
    (Activations::kStripe / Span::kInputs * sizeof(Span) + 63) / 64 * 64;
