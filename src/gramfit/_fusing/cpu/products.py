"""The loop that sums products of a tile's columns, a register block at a time."""

from gramfit._devices.llvm import Processor
from gramfit._fusing.blocks import BlockTable, block_table
from gramfit._fusing.cpu.builder import Function
from gramfit._fusing.cpu.vectors import Vectors
from gramfit._fusing.program import ProductOutput

# The sums, the narrow side's values and one of the wide side's must all fit in the registers.
_SHAPES = {32: (4, 6), 16: (3, 4)}
_THIN_SHAPE = (1, 8)


def blocks_for(output: ProductOutput, processor: Processor) -> BlockTable:
    """Cut an output into the blocks that suit a processor."""
    is_thin = min(len(output.left), len(output.right)) == 1
    return block_table(output, _THIN_SHAPE if is_thin else _SHAPES[processor.n_registers])


def function_name(shape: tuple[int, int]) -> str:
    """Name the function that sums blocks of a shape."""
    return "sum_blocks_{}x{}".format(*shape)


def sum_blocks(shape: tuple[int, int], column_stride: int, width: int) -> str:
    """Define the function that adds the products of `length` rows of a tile to `sums`.

    Each tile's sums start from zero, so rounding errors grow far more slowly than the rows.
    """
    parameters = "ptr noalias %tile, i64 %length, ptr noalias %table, i64 %n_blocks, ptr %sums"
    code = Function(function_name(shape), parameters)
    vectors, size = Vectors(code, width), shape[0] * shape[1]
    with code.loop(0, "%n_blocks") as block:
        entry = code.offset("i64", "%table", (block.index, sum(shape)))
        numbers = [code.read_integer(entry, k) for k in range(sum(shape))]
        columns = [code.offset("double", "%tile", (number, column_stride)) for number in numbers]
        with code.loop(0, "%length", width, [vectors.constant(0.0)] * size, vectors.kind) as rows:
            pointers = [code.offset("double", column, (rows.index, 1)) for column in columns]
            left = [vectors.load(pointer) for pointer in pointers[: shape[0]]]
            for j, pointer in enumerate(pointers[shape[0] :]):
                right = vectors.load(pointer)
                for i, factor in enumerate(left):
                    product, place = vectors.apply("multiply", factor, right), i * shape[1] + j
                    rows.values[place] = vectors.apply("add", rows.values[place], product)
        for first in range(0, size, width):
            totals = vectors.reduce_each("add", rows.values[first : first + width])
            pointer = code.offset("double", "%sums", (block.index, size), (first, 1))
            vectors.store(vectors.apply("add", vectors.load(pointer), totals), pointer)
    return code.text
