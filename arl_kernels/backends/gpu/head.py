"""The forward GEMM, whose epilogue turns each tile of logits into exponentials and row statistics.

The letters are those of docs/kernels.md: u is a raw logit, d is a final logit less its row's reference, and e = exp(d).
"""

import triton
import triton.language as tl

ABSENT = tl.constexpr(-1e30)  # stands for a column that is left out; finite, so that e * d is 0 and not NaN
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
FLOAT16_TOP = tl.constexpr(16384.0)  # a quarter of the largest float16
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    first: tl.tensor,
    k: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Load the [ROWS, DEPTH] tile that starts at row `first` and column `k`, with zeros beyond the matrix."""
    rows = first + tl.arange(0, ROWS)[:, None]
    depths = k + tl.arange(0, DEPTH)[None, :]
    return tl.load(matrix + rows.to(tl.int64) * width + depths, (rows < height) & (depths < width), 0.0)


@triton.jit(do_not_specialize=["num_rows", "vocab"], do_not_specialize_on_alignment=["num_blocks"])
def head_forward(
    hidden: tl.tensor,  # [num_rows, width]; with TMA, this, weight and workspace are tensor descriptors
    weight: tl.tensor,  # [vocab, width]
    workspace: tl.tensor,  # [num_rows, pitch], or None
    bias: tl.tensor,  # [vocab], or None
    labels: tl.tensor,
    ref: tl.tensor,
    inv_temperature: tl.tensor,
    partials: tl.tensor,  # [column tiles, 3, num_rows]
    blocks: tl.tensor,  # the row blocks to work on
    num_blocks: tl.tensor,  # how many; it stays on the device, so the overflow guard needs no host sync
    num_rows: tl.tensor,
    vocab: tl.tensor,
    width: tl.tensor,
    pitch: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,  # or None
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """Write each tile's maximum of d and its sums of e and e * d, with the label's column left out."""
    count = tl.load(num_blocks)
    # Persistent programs, with row blocks varying fastest, so that the weight streams from memory once.
    for job in range(tl.program_id(0), count * tl.cdiv(vocab, COLUMNS), tl.num_programs(0)):
        tile = job // count
        first_row = tl.load(blocks + job % count) * ROWS
        first_column = tile * COLUMNS
        u = tl.zeros((ROWS, COLUMNS), tl.float32)
        for k in range(0, width, DEPTH):
            if TMA:
                left = hidden.load([first_row, k])
                right = weight.load([first_column, k])
            else:
                left = _load_rows(hidden, first_row, k, num_rows, width, ROWS, DEPTH)
                right = _load_rows(weight, first_column, k, vocab, width, COLUMNS, DEPTH)
            u = tl.dot(left, right.T, u, input_precision="ieee")

        # Built after the loop: held across it, these spill registers on sm_100.
        rows = first_row + tl.arange(0, ROWS)
        columns = first_column + tl.arange(0, COLUMNS)
        live = rows < num_rows
        if bias is not None:
            u += tl.load(bias + columns, columns < vocab, 0.0)[None, :]
            u = tl.where(u < ABSENT, ABSENT, u)  # a bias of -inf bans a token
        if softcap is not None:  # from exp, since the hardware's tanh has only about 11 good bits
            u = softcap - 2.0 * softcap / (tl.exp(u * (2.0 * logit_scale / softcap)) + 1.0)
        # d is in bits until it is summed, since the hardware's exponential is that of 2.
        gain = tl.load(inv_temperature + rows, live, 1.0) * LOG2_E
        if softcap is None:
            gain *= logit_scale
        d = u * gain[:, None] - (tl.load(ref + rows, live, 0.0) * LOG2_E)[:, None]
        label = tl.load(labels + rows, live, -1)
        counted = (columns[None, :] < vocab) & (columns[None, :] != label[:, None])
        d = tl.where(counted, d, ABSENT)

        partial = partials + tile.to(tl.int64) * 3 * num_rows + rows
        tl.store(partial, tl.max(d, 1) * LN_2, live)
        e = tl.exp2(d)  # may overflow, in a row that the guard then redoes
        tl.store(partial + num_rows, tl.sum(e, 1), live)
        tl.store(partial + 2 * num_rows, tl.sum(e * d, 1) * LN_2, live)
        if workspace is not None:
            if TMA:
                workspace.store([first_row, first_column], e.to(tl.bfloat16))
            else:
                cells = workspace + rows[:, None].to(tl.int64) * pitch + columns[None, :]
                tl.store(cells, e.to(workspace.dtype.element_ty), live[:, None] & (columns[None, :] < pitch))


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    """The hardware's own logarithm, good to 22 bits. Triton's is some twenty instructions."""
    if INTERPRETED:
        log = tl.log2(x)
    else:
        log = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return log


@triton.jit(
    do_not_specialize=["first_column"],
    do_not_specialize_on_alignment=["constant", "slope", "label_grad", "ref", "inv_cap"],
)
def row_pass(
    block: tl.tensor,  # [rows, width] of the workspace
    out: tl.tensor,  # [rows, width]; it may be the block
    labels: tl.tensor,
    constant: tl.tensor,
    slope: tl.tensor,
    label_grad: tl.tensor,
    ref: tl.tensor,
    inv_cap: tl.tensor,  # or None
    first_column: tl.tensor,
    width: tl.tensor,  # rounded up to a multiple of 64, as pitches are, which keeps the accesses vectorised
    pitch: tl.tensor,
    out_pitch: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Turn exponentials into the logits' gradients, as records.RowPass describes."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    e = tl.load(block + row * pitch + columns, inside, 0.0).to(tl.float32)
    bits = _log2(tl.maximum(e, 1e-37))
    grad = e * (tl.load(constant + row) + tl.load(slope + row) * LN_2 * bits)
    if inv_cap is not None:
        tanh = (bits * LN_2 + tl.load(ref + row)) * tl.load(inv_cap + row)
        grad *= tl.maximum(1.0 - tanh * tanh, 0.0)
    grad = tl.where(columns == tl.load(labels + row) - first_column, tl.load(label_grad + row), grad)
    tl.store(out + row * out_pitch + columns, grad.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize_on_alignment=["bounds", "scales"])
def to_float16(
    workspace: tl.tensor, bounds: tl.tensor, scales: tl.tensor, pitch: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Rewrite a bf16 workspace as float16. Each row is multiplied into that range, and its scale divided to match."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    factor = FLOAT16_TOP / tl.maximum(tl.load(bounds + row), 1e-30)
    cells = workspace + row * pitch + columns
    values = tl.load(cells, columns < pitch, 0.0).to(tl.float32) * factor
    tl.store(cells.to(tl.pointer_type(tl.float16)), values.to(tl.float16), columns < pitch)
    if tl.program_id(1) == 0:
        tl.store(scales + row, tl.load(scales + row) / factor)
