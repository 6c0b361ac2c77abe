// Dense convolution and its gradients as products of implicit matrices, for layers that memory bounds.
//
// A block computes `TILE_M` by `TILE_N` results, `TILE_K` terms at a time. Operands pass through registers
// on their way to shared memory, which is where their sources are applied, and the next ones are fetched
// while these are multiplied.
//
//                   m               n               k
//   FORWARD         output pixel    output channel  tap, input channel
//   INPUT_GRADIENT  input pixel     input channel   tap, output channel
//   WEIGHT_GRADIENT output channel  tap, channel    output pixel

enum Product { FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT };

// How a matrix's rows and columns lead to a tensor's values.
enum Walk {
    // The tensor is the matrix.
    DIRECT,
    // A row is an output pixel, and a column a tap and a channel of the input.
    WINDOWS,
    // A row is an input pixel, and a column a tap and a channel of the output.
    REVERSE_WINDOWS,
    // A row is a tap and an output channel of the weights, and a column an input channel.
    TAPS_FIRST,
};

struct Matrix {
    unsigned rows, columns;
    // The map whose pixels are the rows, and the channels that go with one tap.
    Divisor width, height, channels;
    // The map that is read.
    unsigned in_height, in_width;
};

struct Args {
    A a;
    B b;
    Out out;
    // Starts at zero.
    float* weight_gradient;
    Matrix left, right;
};

// Padding rows by one access keeps them on different banks.
template <int COLUMNS> constexpr int PITCH = COLUMNS + 16 / sizeof(T);

// One thread's part of a tile of an operand: `RUN` adjacent columns of a few rows.
template <class S, Walk WALK, int RUN, int ROWS, int COLUMNS> struct Loader {
    static constexpr int LANES = COLUMNS / RUN, STEP = THREADS / LANES, PASSES = ROWS / STEP;
    static constexpr int ROW_PITCH = PITCH<COLUMNS>, LENGTH = ROWS * ROW_PITCH;
    static_assert(LANES <= THREADS && PASSES >= 1 && PASSES <= 32, "the tile must divide among the threads");

    typename S::template Raw<RUN> raw[PASSES];
    typename S::template Terms<RUN> terms;
    unsigned channel, inside_rows;
    int tap_y, tap_x;
    bool inside_columns;

    DEVICE void aim(const S& source, const Matrix& matrix, unsigned first_column) {
        unsigned column = first_column + threadIdx.x % LANES * RUN;
        inside_columns = column < matrix.columns;
        channel = inside_columns ? column : 0;
        if constexpr (WALK == WINDOWS || WALK == REVERSE_WINDOWS) {
            unsigned tap = channel;
            channel = matrix.channels.take(tap);
            tap_y = tap / SIZE - PAD, tap_x = tap % SIZE - PAD;
        }
        source.prepare(terms, channel);
    }

    // Whether the row has a value in this thread's columns, and where.
    DEVICE bool locate(const Matrix& matrix, unsigned row, unsigned& at) const {
        bool inside = inside_columns && row < matrix.rows;
        if constexpr (WALK == DIRECT) {
            at = row * matrix.columns + channel;
        } else if constexpr (WALK == TAPS_FIRST) {
            unsigned output = matrix.channels.take(row);
            at = (output * SIZE * SIZE + row) * matrix.columns + channel;
        } else {
            unsigned x = matrix.width.take(row), y = matrix.height.take(row);
            if constexpr (WALK == WINDOWS) {
                y = y * STRIDE + tap_y, x = x * STRIDE + tap_x;
            } else {
                y -= tap_y, x -= tap_x;
                inside &= y % STRIDE == 0 && x % STRIDE == 0;
                y /= STRIDE, x /= STRIDE;
            }
            // What fell below zero has wrapped round.
            inside &= y < matrix.in_height && x < matrix.in_width;
            at = ((row * matrix.in_height + y) * matrix.in_width + x) * matrix.channels.value + channel;
        }
        return inside;
    }

    DEVICE void fetch(const S& source, const Matrix& matrix, unsigned first_row) {
        inside_rows = 0;
        EACH(pass, PASSES) {
            unsigned at;
            bool inside = locate(matrix, first_row + threadIdx.x / LANES + pass * STEP, at);
            source.fetch(raw[pass], inside ? at : 0);
            inside_rows |= unsigned(inside) << pass;
        }
    }

    DEVICE void put(const S& source, T* tile) const {
        EACH(pass, PASSES) {
            Pack<T, RUN> pack;
            if constexpr (S::template IS_PLAIN<T>) {
                pack = raw[pass].tensor;
            } else {
                float values[RUN];
                EACH(i, RUN) values[i] = source.value(raw[pass], terms, i);
                pack = Pack<T, RUN>::of(values);
            }
            EACH(i, (sizeof(pack) + 3) / 4) pack.words[i] = inside_rows >> pass & 1 ? pack.words[i] : 0;
            *(Pack<T, RUN>*)(tile + (threadIdx.x / LANES + pass * STEP) * ROW_PITCH + threadIdx.x % LANES * RUN) = pack;
        }
    }
};

// Whether an operand's rows run along k.
constexpr bool LEFT_BY_K = Product(PRODUCT) == WEIGHT_GRADIENT, RIGHT_BY_K = Product(PRODUCT) != FORWARD;
using Left = Loader<A, Walk(LEFT_WALK), LEFT_V, LEFT_BY_K ? TILE_K : TILE_M, LEFT_BY_K ? TILE_M : TILE_K>;
using Right = Loader<B, Walk(RIGHT_WALK), RIGHT_V, RIGHT_BY_K ? TILE_K : TILE_N, RIGHT_BY_K ? TILE_N : TILE_K>;

constexpr int WARPS_N = THREADS / 32 / WARPS_M, WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N;
constexpr int RESULT_PITCH = TILE_N + 8;

// One thread's results, laid out as the tensor cores have them.
struct Accumulator {
    float sums[WARP_M / 16][WARP_N / 8][4];

    DEVICE static int first_m() { return threadIdx.x / 32 / WARPS_N * WARP_M; }
    DEVICE static int first_n() { return threadIdx.x / 32 % WARPS_N * WARP_N; }

    template <bool BY_K, int ROW_PITCH> DEVICE static const T* cell(const T* tile, int across, int k) {
        return tile + (BY_K ? k * ROW_PITCH + across : across * ROW_PITCH + k);
    }

    // The row that this lane gives to `load_matrices`, for the 8x8 matrix with this corner.
    template <bool BY_K, int ROW_PITCH> DEVICE static const T* matrix_row(const T* tile, int across, int k) {
        return cell<BY_K, ROW_PITCH>(tile, across, k) + threadIdx.x % 8 * ROW_PITCH;
    }

    DEVICE void multiply(const T* left, const T* right) {
        int lane = threadIdx.x % 32;
        if constexpr (HAS_TENSOR_CORES && sizeof(T) == 2) {
            int low = lane / 8 % 2 * 8, high = lane / 16 * 8;
            EACH(k, TILE_K / 16) {
                unsigned a[WARP_M / 16][4], b[WARP_N / 16][4];
                EACH(m, WARP_M / 16) {
                    load_matrices<LEFT_BY_K>(a[m], matrix_row<LEFT_BY_K, Left::ROW_PITCH>(left, first_m() + m * 16 + low, k * 16 + high));
                }
                EACH(n, WARP_N / 16) {
                    load_matrices<RIGHT_BY_K>(b[n], matrix_row<RIGHT_BY_K, Right::ROW_PITCH>(right, first_n() + n * 16 + high, k * 16 + low));
                }
                EACH(m, WARP_M / 16) EACH(n, WARP_N / 8) {
                    multiply_matrices<SAME<T, bf16>>(sums[m][n], a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
                }
            }
        } else {
#pragma unroll 4
            for (int k = 0; k < TILE_K; ++k) {
                EACH(m, WARP_M / 16) EACH(n, WARP_N / 8) EACH(i, 4) {
                    auto a = cell<LEFT_BY_K, Left::ROW_PITCH>(left, first_m() + m * 16 + i / 2 * 8 + lane / 4, k);
                    auto b = cell<RIGHT_BY_K, Right::ROW_PITCH>(right, first_n() + n * 8 + lane % 4 * 2 + i % 2, k);
                    sums[m][n][i] += load<1>(a)[0] * load<1>(b)[0];
                }
            }
        }
    }

    DEVICE void put(float* results) const {
        int lane = threadIdx.x % 32;
        EACH(m, WARP_M / 16) EACH(n, WARP_N / 8) EACH(half, 2) {
            float pair[2] = {sums[m][n][2 * half], sums[m][n][2 * half + 1]};
            store(results + (first_m() + m * 16 + half * 8 + lane / 4) * RESULT_PITCH + first_n() + n * 8 + lane % 4 * 2, pair);
        }
    }
};

union alignas(16) Shared {
    struct { T left[Left::LENGTH], right[Right::LENGTH]; } tiles;
    float results[TILE_M * RESULT_PITCH];
    float scratch[2 * THREADS * V];
};

// Multiplies the operands that were fetched, while `fetch_next` gets the next ones.
template <class Fetch>
DEVICE void step(const Args& g, Shared& shared, Left& left, Right& right, Accumulator& accumulator, Fetch fetch_next) {
    left.put(g.a, shared.tiles.left);
    right.put(g.b, shared.tiles.right);
    __syncthreads();
    fetch_next();
    accumulator.multiply(shared.tiles.left, shared.tiles.right);
    __syncthreads();
}

// The block keeps its columns, and takes every `gridDim.y`th tile of pixels.
DEVICE void convolve(const Args& g, Shared& shared) {
    constexpr int LANES = TILE_N / V, STEP = THREADS / LANES, PASSES = TILE_M / STEP, BATCH = PASSES < 4 ? PASSES : 4;
    unsigned pixels = g.left.rows, depth = g.left.columns, channels = RIGHT_BY_K ? g.right.columns : g.right.rows;
    unsigned first_n = blockIdx.x * TILE_N, column = threadIdx.x % LANES * V, c = min(first_n + column, channels - V);
    Left left;
    Right right;
    auto fetch = [&](unsigned m, unsigned k) {
        left.aim(g.a, g.left, k);
        left.fetch(g.a, g.left, m);
        right.aim(g.b, g.right, RIGHT_BY_K ? first_n : k);
        right.fetch(g.b, g.right, RIGHT_BY_K ? k : first_n);
    };
    Out::Totals<V> totals = {};
    fetch(blockIdx.y * TILE_M, 0);
    for (unsigned m = blockIdx.y * TILE_M; m < pixels; m += gridDim.y * TILE_M) {
        auto row = [&](int pass) { return threadIdx.x / LANES + pass * STEP; };
        auto place = [&](int pass) { return min(m + row(pass), pixels - 1) * channels + c; };
        Out::Raw<V> raw[BATCH];
        EACH(pass, BATCH) g.out.fetch(raw[pass], place(pass));

        Accumulator accumulator = {};
        for (unsigned k = 0; k < depth; k += TILE_K) {
            step(g, shared, left, right, accumulator, [&] {
                bool last = k + TILE_K >= depth;
                unsigned next = last ? m + gridDim.y * TILE_M : m;
                if (next < pixels) fetch(next, last ? 0 : k + TILE_K);
            });
        }
        accumulator.put(shared.results);
        Out::Terms<V> terms;
        g.out.prepare(terms, c);
        __syncthreads();
#pragma unroll 1
        for (int first = 0; first < PASSES; first += BATCH) {
            if (first > 0) EACH(pass, BATCH) g.out.fetch(raw[pass], place(first + pass));
            EACH(pass, BATCH) {
                auto results = load<V>(shared.results + row(first + pass) * RESULT_PITCH + column);
                float values[V];
                EACH(i, V) values[i] = results[i];
                if (m + row(first + pass) < pixels && first_n + column < channels) {
                    g.out.finish(values, raw[pass], terms, totals, place(first + pass));
                }
            }
        }
        __syncthreads();
    }
    g.out.flush(totals, shared.scratch, {LANES, first_n, channels});
}

// The block keeps its part of the weights, and takes every `gridDim.y`th tile of pixels.
DEVICE void correlate(const Args& g, Shared& shared) {
    unsigned pixels = g.left.rows, outputs = g.left.columns, inputs = g.right.columns;
    unsigned tiles_n = (inputs + TILE_N - 1) / TILE_N;
    unsigned first_m = blockIdx.x / tiles_n * TILE_M, first_n = blockIdx.x % tiles_n * TILE_N;
    Left left;
    Right right;
    left.aim(g.a, g.left, first_m);
    right.aim(g.b, g.right, first_n);
    auto fetch = [&](unsigned k) {
        left.fetch(g.a, g.left, k);
        right.fetch(g.b, g.right, k);
    };
    Accumulator accumulator = {};
    fetch(blockIdx.y * TILE_K);
    for (unsigned k = blockIdx.y * TILE_K; k < pixels; k += gridDim.y * TILE_K) {
        step(g, shared, left, right, accumulator, [&] {
            if (k + gridDim.y * TILE_K < pixels) fetch(k + gridDim.y * TILE_K);
        });
    }
    accumulator.put(shared.results);
    __syncthreads();
    unsigned n = threadIdx.x % TILE_N;
    if (first_n + n >= inputs) return;
#pragma unroll 4
    for (unsigned m = threadIdx.x / TILE_N; m < min(unsigned(TILE_M), outputs - first_m); m += THREADS / TILE_N) {
        atomicAdd(g.weight_gradient + (first_m + m) * inputs + first_n + n, shared.results[m * RESULT_PITCH + n]);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS) dense(const Args g) {
    __shared__ Shared shared;
    await_inputs();
#if PRODUCT == 2
    correlate(g, shared);
#else
    convolve(g, shared);
#endif
}
