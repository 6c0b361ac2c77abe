// The kernels that compute each value of their result on its own. A thread keeps `V` channels, and takes
// `UNROLL` pixels at a time.

enum Operation { MAP, MUL, SPREAD, MAX_POOL, MAX_POOL_GRAD, RESIZE, RESIZE_GRAD, CHANNELS };
// The axes along which the smaller operand is repeated.
enum Repeat { NOT_REPEATED, OVER_SPACE, OVER_CHANNELS };

struct Args {
    A a;
    B b;
    Out out;
    Index* index;
    Divisor width, height, pixels;
    unsigned rows, channels;
    // The result may be a part of the tensor that is stored into: its first channel, and that tensor's channels.
    unsigned start, pitch;
    int in_height, in_width, in_channels;
    int size, stride, pad, offset;
};

constexpr bool HAS_INDEX = !SAME<Index, absent>;

// Reads a source that may be repeated.
template <class S, class Terms>
DEVICE void read_repeated(float (&values)[V], const Args& g, const S& source, const Terms& terms, unsigned row, unsigned c) {
    if constexpr (Repeat(REPEAT) == OVER_CHANNELS) {
        typename S::template Terms<1> only;
        float value[1];
        source.prepare(only, 0);
        source.read(value, only, row);
        EACH(i, V) values[i] = value[0];
    } else {
        source.read(values, terms, (Repeat(REPEAT) == OVER_SPACE ? g.pixels.divide(row) : row) * g.channels + c);
    }
}

DEVICE void keep_winners(float (&values)[V], const Args& g, unsigned row, unsigned c) {
    if constexpr (Repeat(REPEAT) == OVER_CHANNELS) {
        float winner = load<1>(g.index + row)[0];
        EACH(i, V) if (winner != float(c + i)) values[i] = 0.0f;
    } else {
        float pixel = g.pixels.take(row);
        auto winners = load<V>(g.index + row * g.channels + c);
        EACH(i, V) if (winners[i] != pixel) values[i] = 0.0f;
    }
}

DEVICE void compute(float (&values)[V], const Args& g, const A::Terms<V>& a, const B::Terms<V>& b, unsigned row, unsigned c) {
    constexpr Operation OP = Operation(OPERATION);
    unsigned sample = row;
    int x = g.width.take(sample), y = g.height.take(sample);
    auto input = [&](int y, int x) { return ((sample * g.in_height + y) * g.in_width + x) * g.channels + c; };
    float other[V];
    EACH(i, V) values[i] = OP == MAX_POOL ? __uint_as_float(0xff800000u) : 0.0f;

    if constexpr (OP == MAP) {
        g.a.read(values, a, row * g.channels + c);
    } else if constexpr (OP == MUL) {
        g.a.read(values, a, row * g.channels + c);
        read_repeated(other, g, g.b, b, row, c);
        EACH(i, V) values[i] *= other[i];
    } else if constexpr (OP == SPREAD) {
        read_repeated(values, g, g.a, a, row, c);
        if constexpr (HAS_INDEX) keep_winners(values, g, row, c);
    } else if constexpr (OP == MAX_POOL) {
        float winners[V] = {};
        int top = y * g.stride - g.pad, left = x * g.stride - g.pad;
        for (int from_y = max(top, 0); from_y < min(top + g.size, g.in_height); ++from_y) {
            for (int from_x = max(left, 0); from_x < min(left + g.size, g.in_width); ++from_x) {
                g.a.read(other, a, input(from_y, from_x));
                float tap = (from_y - top) * g.size + from_x - left;
                EACH(i, V) if (other[i] > values[i]) values[i] = other[i], winners[i] = tap;
            }
        }
        if constexpr (HAS_INDEX) store(g.index + row * g.channels + c, winners);
    } else if constexpr (OP == MAX_POOL_GRAD) {
        y += g.pad, x += g.pad;
        for (int to_y = min(y / g.stride, g.in_height - 1); to_y >= 0 && y - to_y * g.stride < g.size; --to_y) {
            for (int to_x = min(x / g.stride, g.in_width - 1); to_x >= 0 && x - to_x * g.stride < g.size; --to_x) {
                auto winners = load<V>(g.index + input(to_y, to_x));
                g.a.read(other, a, input(to_y, to_x));
                float tap = (y - to_y * g.stride) * g.size + x - to_x * g.stride;
                EACH(i, V) if (winners[i] == tap) values[i] += other[i];
            }
        }
    } else if constexpr (OP == RESIZE) {
        g.a.read(values, a, input(g.height.divide(y * g.in_height), g.width.divide(x * g.in_width)));
    } else if constexpr (OP == RESIZE_GRAD) {
        auto first = [](int at, int copies, Divisor cells) -> int { return cells.divide(at * copies + cells.value - 1); };
        for (int to_y = first(y, g.in_height, g.height); to_y < first(y + 1, g.in_height, g.height); ++to_y) {
            for (int to_x = first(x, g.in_width, g.width); to_x < first(x + 1, g.in_width, g.width); ++to_x) {
                g.a.read(other, a, input(to_y, to_x));
                EACH(i, V) values[i] += other[i];
            }
        }
    } else if (c + g.offset < (unsigned)g.in_channels) {
        g.a.read(values, a, row * g.in_channels + c + g.offset);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) pixel(const Args g) {
    __shared__ __align__(16) float scratch[Out::SUM_COUNT * THREADS * V + 1];
    await_inputs();
    unsigned c = (blockIdx.x * blockDim.x + threadIdx.x) * V;
    Out::Totals<V> totals = {};
    if (c < g.channels) {
        A::Terms<V> a;
        B::Terms<V> b;
        Out::Terms<V> out;
        constexpr bool BY_PIXEL = Repeat(REPEAT) == OVER_CHANNELS;
        if constexpr (!BY_PIXEL || Operation(OPERATION) == MUL) {
            if (c + g.offset < (unsigned)g.in_channels) g.a.prepare(a, c + g.offset);
        }
        if constexpr (!BY_PIXEL) g.b.prepare(b, c);
        g.out.prepare(out, c);
        unsigned step = gridDim.y * blockDim.y * UNROLL;
        for (unsigned first = blockIdx.y * blockDim.y * UNROLL + threadIdx.y; first < g.rows; first += step) {
            float values[UNROLL][V];
            Out::Raw<V> raw[UNROLL];
            EACH(u, UNROLL) {
                unsigned row = min(first + u * blockDim.y, g.rows - 1);
                g.out.fetch(raw[u], row * g.pitch + g.start + c);
                compute(values[u], g, a, b, row, c);
            }
            EACH(u, UNROLL) {
                unsigned row = first + u * blockDim.y;
                if (row < g.rows) g.out.finish(values[u], raw[u], out, totals, row * g.pitch + g.start + c);
            }
        }
    }
    g.out.flush(totals, scratch, {blockDim.x, blockIdx.x * blockDim.x * V, g.channels});
}
