"""Triton kernels of the usual kinds, which are all correct."""

import triton
import triton.language as tl


@triton.jit
def add(out, x, y, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < n
    tl.store(out + index, tl.load(x + index, inside) + tl.load(y + index, inside), inside)


@triton.jit
def fill_each(addresses, BLOCK: tl.constexpr):
    target = tl.load(addresses + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(target + tl.arange(0, BLOCK), 1.0)


@triton.jit
def softmax(out, x, row_stride, column_stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * row_stride + columns * column_stride, columns < width, -float("inf"))
    powers = tl.exp(values - tl.max(values))
    tl.store(out + row * width + columns, powers / tl.sum(powers), columns < width)


@triton.jit
def _normalized(x, width, columns, epsilon):
    values = tl.load(x + columns, columns < width, 0.0)
    centred = tl.where(columns < width, values - tl.sum(values) / width, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + epsilon)
    return centred * scale, scale


@triton.jit
def layer_norm(out, x, weight, bias, width, epsilon, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0) * width, tl.arange(0, BLOCK)
    inside = columns < width
    normalized, _ = _normalized(x + start, width, columns, epsilon)
    result = normalized * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    tl.store(out + start + columns, result, inside)


@triton.jit
def layer_norm_backward(d_x, d_weight, d_bias, d_out, x, weight, width, epsilon, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0) * width, tl.arange(0, BLOCK)
    inside = columns < width
    normalized, scale = _normalized(x + start, width, columns, epsilon)
    incoming = tl.load(d_out + start + columns, inside, 0.0)
    weighted = incoming * tl.load(weight + columns, inside, 0.0)
    correction = (tl.sum(weighted) + normalized * tl.sum(weighted * normalized)) / width
    tl.store(d_x + start + columns, (weighted - correction) * scale, inside)
    tl.atomic_add(d_weight + columns, incoming * normalized, inside)
    tl.atomic_add(d_bias + columns, incoming, inside)


@triton.jit
def histogram(counts, largest, x, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, index < n, 0)
    tl.atomic_add(counts + values, 1, index < n)
    tl.atomic_max(largest, tl.max(values))


@triton.jit
def product(c, a, b, m, n, k, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, 32):
        inner = start + tl.arange(0, 32)
        left = tl.load(a + rows * k + inner[None, :], (rows < m) & (inner[None, :] < k), 0.0)
        right = tl.load(b + inner[:, None] * n + columns, (inner[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(c + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def causal_attention(out, q, k, v, length, scale, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    lanes = tl.program_id(1) * length * WIDTH + tl.arange(0, WIDTH)[None, :]
    queries = tl.load(q + rows[:, None] * WIDTH + lanes, rows[:, None] < length, 0.0)
    largest, weight = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        offsets, inside = columns[:, None] * WIDTH + lanes, columns[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + offsets, inside, 0.0))) * scale
        scores = tl.where(columns[None, :] <= rows[:, None], scores, -float("inf"))
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        powers, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = tl.dot(powers.to(queries.dtype), tl.load(v + offsets, inside, 0.0), total * decay[:, None])
        largest, weight = new_largest, weight * decay + tl.sum(powers, 1)
    tl.store(out + rows[:, None] * WIDTH + lanes, total / weight[:, None], rows[:, None] < length)
