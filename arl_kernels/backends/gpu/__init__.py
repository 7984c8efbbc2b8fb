"""The Triton backend: allocates for the kernels beside this file, and launches them."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from arl_kernels.backends.gpu import head as head_kernels
from arl_kernels.backends.gpu import segments
from arl_kernels.backends.gpu.tiles import Tile, choose_tile
from arl_kernels.backends.plain import Backend, merge_partials
from arl_kernels.records import NUM_SUMS, Chunk, Head, RowPass, SegmentLoss, Terms, Tokens
from arl_kernels.sizes import round_up

PITCH_MULTIPLE = 64
ROW_PASS_COLUMNS = 1024  # for each program
SEGMENT_BLOCK = 256  # the tokens that a program takes at a time
# Major compute capabilities. Consumer Blackwell (12.x) has TMA, but too little shared memory for the tiles that use it.
TMA_CARDS = (9, 10)


class Card(NamedTuple):
    major: int  # of the compute capability
    multiprocessors: int


def describe(device: torch.device) -> Card:
    """What the launchers need to know of the device. Raises if the kernels cannot run there."""
    if device.type != "cuda":
        if triton.knobs.runtime.interpret:  # TRITON_INTERPRET=1 runs the kernels on the host, for debugging
            return Card(major=8, multiprocessors=2)
        raise ValueError(f"backend is 'triton', but the tensors are on {device}. Pass backend='auto', or use CUDA.")
    properties = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise RuntimeError(f"backend is 'triton', but {properties.name} is older than sm_80. Pass backend='auto'.")
    return Card(properties.major, properties.multi_processor_count)


def _pitch(columns: int) -> int:
    return round_up(columns, PITCH_MULTIPLE)


def _suits_tma(matrix: Tensor) -> bool:
    """Whether the matrix has 16-bit entries, and each of its rows starts on a multiple of 16 bytes."""
    return matrix.element_size() == 2 and matrix.data_ptr() % 16 == 0 and matrix.stride(0) % 8 == 0


class TritonBackend(Backend):
    def __init__(self, device: torch.device) -> None:
        self._card = describe(device)
        self._device = device

    def __str__(self) -> str:
        return "the Triton kernels"

    def workspace_shape(self, head: Head, rows: int) -> tuple[int, int, int]:
        return rows, len(head.weight), _pitch(len(head.weight))

    def sweep(self, head: Head, chunk: Chunk, ref: Tensor, workspace: Tensor | None) -> Tensor:
        tile, tma = self._tile(head)
        count = triton.cdiv(len(ref), tile.rows)
        blocks = torch.arange(count, dtype=torch.int32, device=self._device)
        num_blocks = blocks.new_full((1,), count)
        return self._launch(head, chunk, ref, workspace, blocks, num_blocks, tile, tma)

    def sweep_again(self, head: Head, chunk: Chunk, ref: Tensor, workspace: Tensor | None, wanted: Tensor) -> Tensor:
        tile, tma = self._tile(head)
        padding = round_up(len(wanted), tile.rows) - len(wanted)
        wanted_by_block = torch.nn.functional.pad(wanted, (0, padding)).view(-1, tile.rows)
        needed = wanted_by_block.any(1)
        # Sorting lists the needed blocks first. Unlike nonzero, it needs no host sync.
        blocks = needed.int().argsort(descending=True, stable=True).int()
        num_blocks = needed.sum(dtype=torch.int32)
        return self._launch(head, chunk, ref, workspace, blocks, num_blocks, tile, tma)

    def row_pass(self, block: Tensor, rows: RowPass, dtype: torch.dtype) -> Tensor:
        height, width = block.shape
        out = block.new_empty(height, _pitch(width), dtype=dtype)
        grid = (height, triton.cdiv(width, ROW_PASS_COLUMNS))
        with self._current():
            head_kernels.row_pass[grid](block, out, *rows, block.stride(0), out.stride(0), COLUMNS=ROW_PASS_COLUMNS)
        return out[:, :width]

    def segment_loss(self, tokens: Tokens, bounds: Tensor, terms: Terms, scale: float) -> SegmentLoss:
        if tokens.old_logprobs is None:
            tokens = tokens._replace(old_logprobs=tokens.logprobs)
        num_segments = len(bounds) - 1
        sums = tokens.logprobs.new_empty(num_segments, NUM_SUMS)
        grad_logprobs = torch.empty_like(tokens.logprobs)
        grad_entropy = torch.empty_like(tokens.logprobs)
        with self._current():
            segments.segment_loss[(num_segments,)](
                *tokens,
                bounds,
                sums,
                grad_logprobs,
                grad_entropy,
                scale,
                terms.low,
                terms.high,
                terms.dual_clip,
                terms.tau_pos,
                terms.tau_neg,
                terms.seq_mask_delta,
                terms.tis_cap,
                terms.kl_coef,
                terms.entropy_coef,
                OBJECTIVE=terms.objective,
                KL_ESTIMATOR=terms.kl_estimator,
                PER_SEGMENT_MEAN=terms.aggregation == "seq-mean-token-mean",
                BLOCK=SEGMENT_BLOCK,
            )
        return SegmentLoss(sums.sum(0), grad_logprobs, grad_entropy)

    def _current(self) -> AbstractContextManager[None]:
        """Triton launches on the current device, whichever holds the tensors."""
        return torch.cuda.device(self._device if self._device.type == "cuda" else -1)

    def _tile(self, head: Head) -> tuple[Tile, bool]:
        """The forward GEMM's tile, and whether it loads through TMA."""
        tma = self._card.major in TMA_CARDS and _suits_tma(head.weight)
        plain = head.bias is None and head.softcap is None
        return choose_tile(self._card.major, head.weight.dtype, tma=tma, plain=plain), tma

    def _launch(
        self,
        head: Head,
        chunk: Chunk,
        ref: Tensor,
        workspace: Tensor | None,
        blocks: Tensor,
        num_blocks: Tensor,
        tile: Tile,
        tma: bool,
    ) -> Tensor:
        """Run the forward GEMM on the first `num_blocks` of these row blocks."""

        def operand(matrix: Tensor | None, *block_shape: int) -> Any:
            if matrix is None or not tma:
                return matrix
            return TensorDescriptor.from_tensor(matrix, list(block_shape))

        num_rows = len(ref)
        vocab, width = head.weight.shape
        partials = ref.new_empty(triton.cdiv(vocab, tile.columns), 3, num_rows)
        with self._current():
            head_kernels.head_forward[(self._card.multiprocessors,)](
                operand(chunk.hidden, tile.rows, tile.depth),
                operand(head.weight, tile.columns, tile.depth),
                operand(workspace, tile.rows, tile.columns),
                head.bias,
                chunk.labels.int(),
                ref,
                chunk.inv_temperature,
                partials,
                blocks,
                num_blocks,
                num_rows,
                vocab,
                width,
                _pitch(vocab),
                head.logit_scale,
                head.softcap,
                ROWS=tile.rows,
                COLUMNS=tile.columns,
                DEPTH=tile.depth,
                TMA=tma,
                num_warps=tile.warps,
                num_stages=tile.stages,
                maxnreg=tile.registers,
            )
        return merge_partials(partials)
