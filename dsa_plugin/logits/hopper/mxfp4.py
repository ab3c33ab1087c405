"""MXFP4 in registers. A block is four words, and widens to eight words of e4m3 in the same order."""

from cutlass import Boolean, Float32, Int32

from dsa_plugin.cute import ptx

# A vector's largest block widens to this many times its codes, which takes e2m1's 6 to the top of e4m3's range.
GAIN = 64
# A block's drop is the powers of two from that largest scale down to its own. Up to this one it still lands on normal
# e4m3 values. A vector with a larger drop is "wide".
MAX_DROP = 11
# The eight magnitudes times `GAIN` in e4m3, and what halves all but the zero.
_TABLE = 0x6C686000, 0x7C787470
_HALVE = 0x08080800, 0x08080808
_SIGNS = 0x80808080 - (1 << 32)


def top_scale(scales: Int32) -> Int32:
    """The largest of the four bytes. Halfwords and words compare by their high bytes first."""
    pairs = ptx.compute("max.u16x2 $0, $1, $2;", Int32, scales, scales << 8)
    return ptx.shift_right(ptx.compute("max.u32 $0, $1, $2;", Int32, pairs, pairs << 16), 24)


def block_scale(scales: Int32, block: Int32) -> Int32:
    return ptx.permute(scales, 0, 0x4440 + block)


def is_wide(scales: Int32) -> Boolean:
    return top_scale(scales) - (255 - top_scale(~scales)) > MAX_DROP


def scale_value(scale: Int32) -> Float32:
    """Byte 0 is a subnormal float. Byte 255 has infinity's bits, and the product with zero makes it NaN."""
    value = ptx.compute("max.u32 $0, $1, 0x400000;", Int32, scale << 23).bitcast(Float32)
    return ptx.fma(value, 0.0, value)


def widen(block: list[Int32], drop: Int32 | int) -> list[Int32]:
    """The codes times `GAIN / 2^drop`; garbage past `MAX_DROP`. A nibble's low bits choose a byte of the table."""
    low, high = (entries - drop * halve for entries, halve in zip(_TABLE, _HALVE, strict=True))
    words = []
    for codes in block:
        magnitudes = codes & 0x77777777
        # An odd nibble's sign is already the top bit of a byte, and the shift makes an even one's so.
        for selectors, interleaving in ((magnitudes, 0x5140), (magnitudes >> 16, 0x7362)):
            signs = ptx.permute(codes << 4, codes, interleaving) & _SIGNS
            words.append(ptx.permute(low, high, selectors) | signs)
    return words
