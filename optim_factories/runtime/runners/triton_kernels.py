"""The Triton kernels. They find their tensors through a table of addresses, so one launch serves any number."""

import triton
import triton.language as tl

# A table row: element count, first block, then the addresses of the weights, gradient, state tensors and master.


@triton.jit
def _column(row: tl.tensor, index: tl.constexpr, dtype: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(row + 2 + index).to(tl.pointer_type(dtype))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest value of `dtype`, still in fp32. For bf16 by bits, as the interpreter would truncate."""
    if dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        nearest = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        result = tl.where(x == x, nearest, x)
    else:
        result = x.to(dtype).to(tl.float32)
    return result


@triton.jit
def _block(
    row: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    scale: tl.tensor,
    factors: tl.tensor,
    scalars: tl.tuple,
    sums: tl.tensor,
    KERNEL: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    LAST: tl.constexpr,
    STATES: tl.constexpr,
    MASTER: tl.constexpr,
    WRITES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    # The compiler drops any load that the kernel ignores. WRITES has a bit per column.
    p = tl.load(_column(row, 0, PARAM, ALIGNED) + at, mask).to(tl.float32)
    if MASTER:
        master = tl.load(_column(row, 2 + STATES, tl.float32, ALIGNED) + at, mask)
        p = tl.where(_rounded(master, PARAM) == p, master, p)
    g = tl.load(_column(row, 1, GRAD, ALIGNED) + at, mask).to(tl.float32) * scale
    state = ()
    for i in tl.static_range(STATES):
        value = tl.load(_column(row, 2 + i, LAST if i == STATES - 1 else tl.float32, ALIGNED) + at, mask)
        state = state + (value.to(tl.float32),)  # type: ignore[assignment]  # noqa: RUF005
    p, state, terms = KERNEL(p, g, state, factors, scalars)
    if WRITES & 1:
        tl.store(_column(row, 0, PARAM, ALIGNED) + at, _rounded(p, PARAM).to(PARAM), mask)
        if MASTER:
            tl.store(_column(row, 2 + STATES, tl.float32, ALIGNED) + at, p, mask)
    for i in tl.static_range(STATES):
        if (WRITES >> (2 + i)) & 1:
            if i == STATES - 1:
                tl.store(_column(row, 2 + i, LAST, ALIGNED) + at, _rounded(state[i], LAST).to(LAST), mask)
            else:
                tl.store(_column(row, 2 + i, tl.float32, ALIGNED) + at, state[i], mask)
    for i in tl.static_range(len(terms)):
        tl.store(sums + i, tl.sum(terms[i] if mask is None else tl.where(mask, terms[i], 0.0)))


@triton.jit
def run_pass(
    table: tl.tensor,
    owners: tl.tensor,
    scale: tl.tensor,
    factors: tl.tensor,
    scalars: tl.tuple,
    sums: tl.tensor,
    KERNEL: tl.constexpr,
    PARAM: tl.constexpr,
    GRAD: tl.constexpr,
    LAST: tl.constexpr,
    STATES: tl.constexpr,
    MASTER: tl.constexpr,
    WRITES: tl.constexpr,
    ALIGNED: tl.constexpr,
    FACTORS: tl.constexpr,
    SUMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    owner = tl.load(owners + block)
    row = table + owner * (4 + STATES + MASTER)
    count, start = tl.load(row), (block - tl.load(row + 1)) * BLOCK  # 64-bit, as the table is
    at = start + tl.arange(0, BLOCK)
    s, own, out = tl.load(scale), factors + owner * FACTORS, sums + block * SUMS
    if start + BLOCK <= count:  # no mask, so that the loads stay 16 bytes wide
        _block(row, at, None, s, own, scalars, out, KERNEL, PARAM, GRAD, LAST, STATES, MASTER, WRITES, ALIGNED)
    else:
        _block(row, at, at < count, s, own, scalars, out, KERNEL, PARAM, GRAD, LAST, STATES, MASTER, WRITES, ALIGNED)


@triton.jit
def sum_per_tensor(
    partial: tl.tensor, table: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, SUMS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Adds up each tensor's blocks in a fixed order, with no atomics, so that a run repeats exactly."""
    owner, term = tl.program_id(0), tl.program_id(1)
    first, blocks = tl.load(table + owner * WIDTH + 1), (tl.load(table + owner * WIDTH) + BLOCK - 1) // BLOCK
    total, done = tl.zeros((BLOCK,), tl.float32), blocks * 0
    while done < blocks:
        at = done + tl.arange(0, BLOCK)
        total += tl.load(partial + (first + at) * SUMS + term, at < blocks, other=0.0)
        done += BLOCK
    tl.store(out + owner * SUMS + term, tl.sum(total))


@triton.jit
def move_numbers(addresses: tl.tensor, values: tl.tensor, STORE: tl.constexpr) -> None:
    """Copies between one number per tensor, each at its own address, and a vector of them."""
    index = tl.program_id(0)
    own = tl.load(addresses + index).to(tl.pointer_type(tl.float32))
    if STORE:
        tl.store(own, tl.load(values + index))
    else:
        tl.store(values + index, tl.load(own))
