// Depth-wise convolution, and both of its gradients in one pass. A thread keeps `V` channels, and computes a
// tile of `TILE_H` by `TILE_W` pixels at a time from the patch of `a` that touches it.
//
// Going backward, `a` is the output's gradient and `b` the input, and the tile's sides are multiples of the
// stride, so that the pairs of pixels that meet are known at compile time.

struct Args {
    A a;
    B b;
    Out out;
    const float* weight;
    // Starts at zero.
    float* weight_gradient;
    Divisor tiles_across, tiles_down;
    unsigned tiles, channels;
    int height, width, in_height, in_width;
};

// The first cell of the patch along a side, from the position that matches the tile's corner.
constexpr int FIRST = !BACKWARD ? -PAD : PAD >= SIZE - 1 ? (PAD - SIZE + STRIDE) / STRIDE : (PAD - SIZE + 1) / STRIDE;
template <int TILE> constexpr int PATCH = BACKWARD ? (TILE - 1 + PAD) / STRIDE - FIRST + 1 : (TILE - 1) * STRIDE + SIZE;

// The cell of the window that joins these cells of the patch and the tile, if it is from 0 to `SIZE`.
DEVICE constexpr int tap(int patch, int tile) {
    return BACKWARD ? tile + PAD - (patch + FIRST) * STRIDE : patch - tile * STRIDE;
}

struct Thread {
    Pack<float, V> weights[SIZE][SIZE];
    float gradients[SIZE][SIZE][V];
    A::Terms<V> a;
    B::Terms<V> b;
    Out::Terms<V> out;
    Out::Totals<V> totals;
};

DEVICE void run_tile(Thread& t, const Args& g, unsigned sample, unsigned c) {
    int left = g.tiles_across.take(sample) * TILE_W, top = g.tiles_down.take(sample) * TILE_H;
    int patch_left = (BACKWARD ? left / STRIDE : left * STRIDE) + FIRST;
    int patch_top = (BACKWARD ? top / STRIDE : top * STRIDE) + FIRST;
    // Positions beyond the edge read the nearest pixel, which keeps the loads free of branches.
    auto place = [&](int y, int x, int height, int width) {
        return (sample * height + max(min(y, height - 1), 0)) * width * g.channels + (max(min(x, width - 1), 0) * g.channels + c);
    };
    auto in_tile = [&](int y, int x) { return top + y < g.height && left + x < g.width; };

    Out::Raw<V> raw_out[TILE_H][TILE_W];
    B::Raw<V> raw_b[TILE_H][TILE_W];
    A::Raw<V> raw_a[PATCH<TILE_H>][PATCH<TILE_W>];
    EACH(y, TILE_H) EACH(x, TILE_W) {
        g.b.fetch(raw_b[y][x], place(top + y, left + x, g.height, g.width));
        g.out.fetch(raw_out[y][x], place(top + y, left + x, g.height, g.width));
    }
    EACH(y, PATCH<TILE_H>) EACH(x, PATCH<TILE_W>) {
        g.a.fetch(raw_a[y][x], place(patch_top + y, patch_left + x, g.in_height, g.in_width));
    }

    float sums[TILE_H][TILE_W][V] = {}, inputs[TILE_H][TILE_W][V];
    if constexpr (B::PRESENT) {
        EACH(y, TILE_H) EACH(x, TILE_W) EACH(i, V) inputs[y][x][i] = in_tile(y, x) ? g.b.value(raw_b[y][x], t.b, i) : 0.0f;
    }
    EACH(patch_y, PATCH<TILE_H>) EACH(patch_x, PATCH<TILE_W>) {
        bool inside = unsigned(patch_top + patch_y) < g.in_height && unsigned(patch_left + patch_x) < g.in_width;
        float values[V];
        EACH(i, V) {
            float value = g.a.value(raw_a[patch_y][patch_x], t.a, i);
            values[i] = inside ? value : 0.0f;
        }
        EACH(y, TILE_H) EACH(x, TILE_W) {
            int row = tap(patch_y, y), column = tap(patch_x, x);
            if (row < 0 || row >= SIZE || column < 0 || column >= SIZE) continue;
            EACH(i, V) {
                sums[y][x][i] += values[i] * t.weights[row][column][i];
                if constexpr (B::PRESENT) t.gradients[row][column][i] += values[i] * inputs[y][x][i];
            }
        }
    }
    EACH(y, TILE_H) EACH(x, TILE_W) {
        unsigned at = place(top + y, left + x, g.height, g.width);
        if (in_tile(y, x)) g.out.finish(sums[y][x], raw_out[y][x], t.out, t.totals, at);
    }
}

// Tells the compiler that the two are one, so that it loads and transforms them once.
template <class S> DEVICE void share(S& mask, const S& input) { mask = input; }
template <class S, class Other> DEVICE void share(S&, const Other&) {}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) depthwise(Args g) {
    __shared__ __align__(16) float scratch[(B::PRESENT && SIZE > 2 ? SIZE : 2) * THREADS * V];
    await_inputs();
    if constexpr (MASK_IS_INPUT) share(g.out.mask, g.b);
    unsigned c = (blockIdx.x * blockDim.x + threadIdx.x) * V;
    Thread t = {};
    if (c < g.channels) {
        EACH(y, SIZE) EACH(x, SIZE) t.weights[y][x] = load<V>(g.weight + (y * SIZE + x) * g.channels + c);
        g.a.prepare(t.a, c);
        g.b.prepare(t.b, c);
        g.out.prepare(t.out, c);
        for (unsigned tile = blockIdx.y * blockDim.y + threadIdx.y; tile < g.tiles; tile += gridDim.y * blockDim.y) {
            run_tile(t, g, tile, c);
        }
    }
    Lanes block = {blockDim.x, blockIdx.x * blockDim.x * V, g.channels};
    g.out.flush(t.totals, scratch, block);
    if constexpr (B::PRESENT) {
        EACH(y, SIZE) {
            add_rows(t.gradients[y], scratch, block, [&](int x) { return g.weight_gradient + (y * SIZE + x) * g.channels; });
        }
    }
}
