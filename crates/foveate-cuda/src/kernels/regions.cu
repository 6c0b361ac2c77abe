// Pooling from regions of a map, and its gradient. The geometry is that of the engine's `regions.rs`.
//
// A thread keeps `V` channels. Forward it takes a bin at a time. Backward it takes a pixel, and looks through
// all the regions, so that nothing is added atomically and the sink applies as usual.

struct Args {
    // The map, or the gradient of the bins.
    A a;
    Regions regions;
    Moves moves;
    Out out;
    float* index;
    int count, samples, height, width, channels, side, stride;
};

template <class S> DEVICE float read_one(const S& source, int row, int channels, int c) {
    typename S::template Terms<1> terms;
    float value[1];
    source.prepare(terms, c);
    source.read(value, terms, row * channels + c);
    return value[0];
}

DEVICE int sample_of(const Args& g, int region) {
    return (int)fminf(fmaxf(read_one(g.regions, region, REGION_CHANNELS, 0), 0.0f), g.samples - 1.0f);
}

// A region's window along one axis.
struct Axis {
    float start, end;
    int cells, side, stride;

    DEVICE Axis(const Args& g, int region, int axis) : cells(axis ? g.height : g.width), side(g.side), stride(g.stride) {
        start = read_one(g.regions, region, REGION_CHANNELS, 1 + axis);
        end = read_one(g.regions, region, REGION_CHANNELS, 3 + axis);
        float limit = fminf(fmaxf(read_one(g.regions, region, REGION_CHANNELS, 5 + axis), 1.0f), cells * stride);
        if constexpr (MOVE_CHANNELS > 0) {
            float growth = MOVE_CHANNELS > 2 ? read_one(g.moves, region, MOVE_CHANNELS, 2 + axis) : 0.0f;
            float centre = start + (0.5f + read_one(g.moves, region, MOVE_CHANNELS, axis)) * (end - start);
            float half = 0.5f * (end - start) * expf(fminf(fmaxf(growth, -MAX_LOG_GROWTH), MAX_LOG_GROWTH));
            start = centre - half, end = centre + half;
        }
        start = fmaxf(fminf(start, limit - 1.0f), 0.0f);
        end = fmaxf(fminf(end, limit), start + 1.0f);
    }

    DEVICE float bin_length() const { return __fdiv_rn(end - start, stride * side); }

    DEVICE int sample_count() const { return max((int)ceilf(bin_length()), 1); }

    DEVICE float sample(int bin, int i) const {
        float at = start / stride - 0.5f + (bin + (i + 0.5f) / sample_count()) * bin_length();
        return fminf(fmaxf(at, 0.0f), cells - 1.0f);
    }

    // The first cell that a bin reads, and the one after its last.
    DEVICE int2 reach(int bin) const {
        if constexpr (MAXIMUM) {
            int first = roundf(__fdiv_rn(start, stride)), last = roundf(__fdiv_rn(end, stride));
            float length = __fdiv_rn(last - first + 1, side);
            return {min(first + (int)(bin * length), cells), min(first + (int)ceilf((bin + 1) * length), cells)};
        } else {
            return {(int)sample(bin, 0), min((int)sample(bin, sample_count() - 1) + 2, cells)};
        }
    }

    DEVICE float weight(int bin, int cell) const {
        if constexpr (MAXIMUM) return 1.0f;
        float sum = 0.0f;
        for (int i = 0; i < sample_count(); ++i) sum += fmaxf(1.0f - fabsf(sample(bin, i) - cell), 0.0f);
        return sum / sample_count();
    }
};

DEVICE void read_channels(float (&values)[V], const Args& g, int channel, unsigned at) {
    A::Terms<V> terms;
    g.a.prepare(terms, channel);
    g.a.read(values, terms, at);
}

DEVICE void pool(float (&values)[V], const Args& g, int row, int c) {
    int region = row / (g.side * g.side), bin_y = row / g.side % g.side, bin_x = row % g.side;
    Axis across(g, region, 0), down(g, region, 1);
    int2 xs = across.reach(bin_x), ys = down.reach(bin_y);
    unsigned first = sample_of(g, region) * g.height * g.width;
    float winners[V], cell[V];
    EACH(i, V) winners[i] = -1.0f;
    for (int y = ys.x; y < ys.y; ++y) {
        for (int x = xs.x; x < xs.y; ++x) {
            read_channels(cell, g, c, (first + y * g.width + x) * g.channels + c);
            float weight = down.weight(bin_y, y) * across.weight(bin_x, x);
            EACH(i, V) {
                if constexpr (!MAXIMUM) values[i] += weight * cell[i];
                else if (winners[i] < 0.0f || cell[i] > values[i]) values[i] = cell[i], winners[i] = y * g.width + x;
            }
        }
    }
    if constexpr (HAS_INDEX) store(g.index + row * g.channels + c, winners);
}

DEVICE void spread(float (&values)[V], const Args& g, int row, int c) {
    int x = row % g.width, y = row / g.width % g.height, sample = row / (g.width * g.height);
    for (int region = 0; region < g.count; ++region) {
        if (sample_of(g, region) != sample) continue;
        Axis across(g, region, 0), down(g, region, 1);
        if (x < across.reach(0).x || x >= across.reach(g.side - 1).y) continue;
        for (int bin_y = 0; bin_y < g.side; ++bin_y) {
            int2 ys = down.reach(bin_y);
            for (int bin_x = 0; bin_x < g.side && y >= ys.x && y < ys.y; ++bin_x) {
                int2 xs = across.reach(bin_x);
                if (x < xs.x || x >= xs.y) continue;
                int channel = (bin_y * g.side + bin_x) * g.channels + c;
                unsigned at = region * g.side * g.side * g.channels + channel;
                float dy[V], weight = down.weight(bin_y, y) * across.weight(bin_x, x);
                read_channels(dy, g, channel, at);
                EACH(i, V) if (!HAS_INDEX || g.index[at + i] == y * g.width + x) values[i] += weight * dy[i];
            }
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) regions(const Args g) {
    await_inputs();
    int c = (blockIdx.x * blockDim.x + threadIdx.x) * V, bins = g.side * g.side;
    int rows = BACKWARD ? g.samples * g.height * g.width : g.count * bins;
    if (c >= g.channels) return;
    for (int row = blockIdx.y * blockDim.y + threadIdx.y; row < rows; row += gridDim.y * blockDim.y) {
        float values[V] = {};
        if constexpr (BACKWARD) spread(values, g, row, c);
        else pool(values, g, row, c);
        Out::Terms<V> terms;
        Out::Raw<V> raw;
        Out::Totals<V> totals = {};
        g.out.prepare(terms, BACKWARD ? c : row % bins * g.channels + c);
        g.out.fetch(raw, row * g.channels + c);
        g.out.finish(values, raw, terms, totals, row * g.channels + c);
    }
}
