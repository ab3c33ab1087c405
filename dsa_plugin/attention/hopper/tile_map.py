"""A tensor map of 16-bit pages, with which one instruction brings a whole tile into a wide block's swizzled panels."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass.cute.nvgpu import cpasync

from dsa_plugin.attention.hopper import TILE
from dsa_plugin.cute import wgmma
from dsa_plugin.formats.kv_cache import QK_DIM

_ROW = wgmma.ROW_BYTES // 2
# A row of a panel, a token, a panel.
_BOX = (_ROW, TILE, QK_DIM // _ROW)
_SWIZZLE_128B = (3, 4, 3)


class TileMap(NamedTuple):
    atom: cute.CopyAtom
    coordinates: cute.Tensor

    def copy(self, target: Int32, page: Int32, tile_in_page: Int32, barrier: Int32, policy: Int64) -> None:
        """For a whole warp to call. The copy engine counts the bytes on `barrier`."""
        shared = cutlass.AddressSpace.smem
        start = cute.make_ptr(self.atom.value_type, target, shared, assumed_align=wgmma.ALIGNMENT)
        panels = cute.make_tensor(cute.recast_ptr(start, cute.make_swizzle(*_SWIZZLE_128B)), cute.make_layout(_BOX))
        tile = cute.local_tile(self.coordinates, _BOX, (0, tile_in_page, 0, page))
        into, source = cpasync.tma_partition(
            self.atom, 0, cute.make_layout(1), cute.group_modes(panels, 0, 3), cute.group_modes(tile, 0, 3)
        )
        cute.copy(self.atom, source, into, tma_bar_ptr=cute.make_ptr(Int64, barrier, shared), cache_policy=policy)


def map_tiles(mCache: cute.Tensor) -> TileMap:
    """On the host. A page must hold a whole number of tiles."""
    (pages, page_size, *_), (page_stride, token_stride, *_) = mCache.shape, mCache.stride
    layout = cute.make_layout((_ROW, page_size, _BOX[-1], pages), stride=(1, token_stride, _ROW, page_stride))
    panels = cute.make_composed_layout(cute.make_swizzle(*_SWIZZLE_128B), 0, cute.make_layout(_BOX))
    load = cpasync.CopyBulkTensorTileG2SOp()
    return TileMap(*cpasync.make_tiled_tma_atom(load, cute.make_tensor(mCache.iterator, layout), panels, _BOX))
