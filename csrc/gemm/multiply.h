// Rows times a weight matrix. F is a weight format; see quant/formats.h. Every shape of tile does the
// same arithmetic for an output, so shapes are chosen for speed alone.

#include "tile.h"
#include "wide.h"

template <class F>
void multiply(const MatrixView& matrix, int first, int last, const Inputs& inputs, float* out, size_t out_stride) {
    int panel = first * kBand / kPanel, end = last * kBand / kPanel;
    if constexpr (F::kWideTileRows > 0) {
        int parts = (inputs.rows + kWideRows - 1) / kWideRows;
        for (; inputs.rows >= kManyRows && panel + kWidePanels <= end; panel += kWidePanels)
            for (int part = 0; part < parts; part++) {
                int row = inputs.rows * part / parts, rows = inputs.rows * (part + 1) / parts - row;
                multiply_wide<F>(matrix, panel, {rows, inputs.stride, inputs.data + row * inputs.stride}, out + row * out_stride,
                                 out_stride);
            }
    }
    for (; panel < end; panel += kTilePanels) multiply_tiles<F>(matrix, panel, inputs, out, out_stride);
}
