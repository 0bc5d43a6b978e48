// The kernels of GPT-2 for one token at a time, in float32.
//
// decode.py defines THREADS (the size of a block), COLUMNS, and the model's sizes: WIDTH, HEADS, LAYERS,
// POSITIONS, VOCABULARY and EPSILON. Whatever changes from token to token is read from device memory, so that
// one recording of the launches serves every token.

constexpr int WARP = 32, WARPS = THREADS / WARP, HEAD = WIDTH / HEADS;
constexpr unsigned ALL_LANES = 0xffffffff;
constexpr float LOWEST = -3.4e38f;

struct Sum {
    __device__ float operator()(float a, float b) const { return a + b; }
};

struct Max {
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Combines the values of the lanes that are a multiple of `stride` apart, and gives each of them the result.
template <class Combine> __device__ float warp_reduce(float value, Combine combine, int stride = 1) {
    for (int distance = WARP / 2; distance >= stride; distance /= 2)
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Combines the values of a whole block, and gives every thread the result. It is also a barrier.
template <class Combine> __device__ float block_reduce(float value, Combine combine) {
    __shared__ float of_warp[WARPS];
    value = warp_reduce(value, combine);
    if (threadIdx.x % WARP == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = of_warp[0];
    for (int warp = 1; warp < WARPS; warp++) value = combine(value, of_warp[warp]);
    __syncthreads();  // The next call writes of_warp again.
    return value;
}

__device__ float4 load4(const float* address) { return *reinterpret_cast<const float4*>(address); }

__device__ float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Starts a round: looks up the present token, and notes whether the next one is still unknown. One block.
__global__ void embed(float* x, int* must_predict, const int* tokens, const int* position,
                      const float* of_token, const float* of_position) {
    const int here = *position, token = tokens[here];
    for (int i = threadIdx.x; i < WIDTH; i += THREADS)
        x[i] = of_token[token * WIDTH + i] + of_position[here * WIDTH + i];
    if (threadIdx.x == 0) *must_predict = tokens[here + 1] < 0;
}

// One block.
__global__ void layer_norm(float* y, const float* x, const float* weight, const float* bias) {
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) sum += x[i];
    const float mean = block_reduce(sum, Sum()) / WIDTH;
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) squares += (x[i] - mean) * (x[i] - mean);
    const float scale = rsqrtf(block_reduce(squares, Sum()) / WIDTH + float(EPSILON));
    for (int i = threadIdx.x; i < WIDTH; i += THREADS) y[i] = (x[i] - mean) * scale * weight[i] + bias[i];
}

// These are the ways in which `linear` can store a result.
struct Assign {
    __device__ static void store(float& y, float value) { y = value; }
};

struct Add {
    __device__ static void store(float& y, float value) { y += value; }
};

struct Gelu {
    __device__ static void store(float& y, float v) {
        y = 0.5f * v * (1 + tanhf(0.7978845608f * (v + 0.044715f * v * v * v)));
    }
};

// Computes x @ weight + bias, where weight has `inputs` rows. One block for each COLUMNS outputs.
//
// Reading the weights takes nearly all the time. Neighbouring threads therefore read neighbouring columns, four
// each, and the rows are split among the rest of the block, which keeps many loads in flight.
template <class Output>
__global__ void linear(float* y, const float* x, const float* weight, const float* bias, int inputs) {
    constexpr int ACROSS = COLUMNS / 4;
    __shared__ float of_warp[WARPS][COLUMNS];
    const int outputs = gridDim.x * COLUMNS, first = blockIdx.x * COLUMNS, column = threadIdx.x % ACROSS * 4;

    float sums[4] = {};
#pragma unroll 6
    for (int row = threadIdx.x / ACROSS; row < inputs; row += THREADS / ACROSS) {
        const float4 w = load4(weight + row * outputs + first + column);
        sums[0] += x[row] * w.x;
        sums[1] += x[row] * w.y;
        sums[2] += x[row] * w.z;
        sums[3] += x[row] * w.w;
    }
    for (int i = 0; i < 4; i++) {
        const float sum = warp_reduce(sums[i], Sum(), ACROSS);
        if (threadIdx.x % WARP < ACROSS) of_warp[threadIdx.x / WARP][column + i] = sum;
    }
    __syncthreads();

    if (threadIdx.x < COLUMNS) {
        float sum = bias[first + threadIdx.x];
        for (int warp = 0; warp < WARPS; warp++) sum += of_warp[warp][threadIdx.x];
        Output::store(y[first + threadIdx.x], sum);
    }
}

// Adds this token's key and value to the cache, and attends to every token so far. One block for each head.
//
// qkv has the shape (3, HEADS, HEAD), and the cache has the shape (tokens, LAYERS, 2, HEADS, HEAD).
__global__ void attend(float* y, const float* qkv, float* cache, const int* position, int layer) {
    constexpr size_t ROW = LAYERS * 2 * WIDTH;
    constexpr int SLICES = THREADS / HEAD;
    __shared__ float scores[POSITIONS], of_slice[THREADS];
    const int here = *position, head = blockIdx.x * HEAD, thread = threadIdx.x;
    const float* query = qkv + head;
    float *keys = cache + layer * 2 * WIDTH + head, *values = keys + WIDTH;

    if (thread < HEAD) {
        keys[here * ROW + thread] = query[WIDTH + thread];
        values[here * ROW + thread] = query[2 * WIDTH + thread];
    }
    __syncthreads();

    float highest = LOWEST, total = 0;
    for (int token = thread; token <= here; token += THREADS) {
        float score = 0;
        for (int i = 0; i < HEAD; i += 4) score += dot(load4(query + i), load4(keys + token * ROW + i));
        scores[token] = score / sqrtf(HEAD);
        highest = fmaxf(highest, scores[token]);
    }
    highest = block_reduce(highest, Max());
    for (int token = thread; token <= here; token += THREADS) {
        scores[token] = expf(scores[token] - highest);
        total += scores[token];
    }
    total = block_reduce(total, Sum());

    // The tokens are split into slices, and each thread sums one element of the values over one slice.
    if (thread < SLICES * HEAD) {
        float sum = 0;
#pragma unroll 8
        for (int token = thread / HEAD; token <= here; token += SLICES)
            sum += scores[token] * values[token * ROW + thread % HEAD];
        of_slice[thread] = sum;
    }
    __syncthreads();
    if (thread < HEAD) {
        float sum = 0;
        for (int slice = 0; slice < SLICES; slice++) sum += of_slice[slice * HEAD + thread];
        y[head + thread] = sum / total;
    }
}

// Computes embeddings @ x. One warp for each token of the vocabulary.
__global__ void unembed(float* logits, const float* x, const float* embeddings) {
    const int token = blockIdx.x * WARPS + threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (token >= VOCABULARY) return;
    float sum = 0;
#pragma unroll
    for (int start = 0; start < WIDTH; start += 4 * WARP)
        if (const int i = start + 4 * lane; i < WIDTH)
            sum += dot(load4(x + i), load4(embeddings + token * WIDTH + i));
    sum = warp_reduce(sum, Sum());
    if (lane == 0) logits[token] = sum;
}

// Makes the token with the highest logit the next one. Among equals, the first wins. One block.
__global__ void choose(int* tokens, const int* position, const float* logits) {
    float highest = LOWEST;
    int best = 0;
#pragma unroll 16
    for (int token = threadIdx.x; token < VOCABULARY; token += THREADS)
        if (logits[token] > highest) highest = logits[token], best = token;
    const bool is_winner = highest == block_reduce(highest, Max());
    const float first_winner = -block_reduce(is_winner ? -best : LOWEST, Max());
    if (threadIdx.x == 0) tokens[*position + 1] = int(first_winner);
}

// Ends a round, and decides whether the loop goes on. One thread.
__global__ void advance(int* position, int* more, const int* last, const int* tokens, const int* must_predict,
                        int end_of_text) {
    const int next = ++*position;
    *more = next < *last && !(*must_predict && tokens[next] == end_of_text);
}
