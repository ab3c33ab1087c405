"""What each PTX instruction does, as C over `machine.h`. A pattern must match the whole opcode.

In a template `{1}` is operand 1 as a value of the opcode's last type, `{1:u32}` is the same as another type, and
`{1:u32[]}` as an array. `{type}` is that last type, `{count}` the length of the first vector operand, and a pattern's
named groups are fields too. Where an operand is optional, the number of operands chooses the template.
"""

_INT = r"[usb](?P<width>8|16|32|64)"
_HALF = r"(?P<half>b?f16)"
_ACCESS = r"(\.volatile)?\.(?P<space>param|global|shared)(::cta)?(\.nc|\.L[12]::\w+)*(\.v[24])?"
_MATRICES = r"\.sync\.aligned\.m8n8\.x[124]"
_MBARRIER = r"\.shared(::cta)?\.b64"
_WGMMA = r"wgmma\.mma_async\.sync\.aligned\.m64n(?P<columns>\d+)"
_PRODUCT = "multiply_warpgroup({kind}, {columns}, {3:pred}, {0:u32[]}, %s, {2:u64}, %s)"
_UNSCALED = 'require({4:u32} == 1 && {5:u32} == 1, "a negated operand is not modelled")'

# The value goes to operand 0.
ARITHMETIC = {
    r"mov\.(pred|[usbf]\d+)": "{1:u64}",
    r"cvta\.param\.u64": "{1}",
    r"selp\.[usbf]\d+": "{3:pred} ? {1:u64} : {2:u64}",
    rf"setp\.(?P<op>eq|ne|lt|le|gt|ge|num|nan)\.({_INT}|f32)": "op_{op}({1}, {2})",
    r"setp\.(?P<op>eq|ne|lt|le|gt|ge)u\.f32": "op_nan({1}, {2}) || op_{op}({1}, {2})",
    rf"(?P<op>add|sub|min|max|and|or|xor)\.({_INT}|pred)": "op_{op}({1}, {2})",
    r"(?P<op>min|max)\.relu\.s32": "op_max(op_{op}({1}, {2}), 0)",
    r"(?P<op>add|min|max)\.(?P<item>[us]16)x2": (
        "(u16)op_{op}(({item}){1}, ({item}){2}) | op_{op}(({item})({1} >> 16), ({item})({2} >> 16)) << 16"
    ),
    r"not\.pred": "!{1}",
    r"not\.b\d+": "~{1}",
    r"neg\.s\d+": "-{1}",
    r"abs\.s\d+": "op_max({1}, -{1})",
    rf"mul\.lo\.{_INT}": "{1} * {2}",
    rf"mad\.lo\.{_INT}": "{1} * {2} + {3}",
    rf"mul\.hi\.{_INT}": "(__int128){1} * {2} >> {width}",
    rf"mul\.wide\.{_INT}": "(s64){1} * {2}",
    rf"mad\.wide\.{_INT}": "(s64){1} * {2} + {3:s64}",
    rf"(?P<op>div|rem)\.{_INT}": "{2} ? op_{op}((__int128){1}, {2}) : -1",
    rf"shl\.{_INT}": "{2:u32} < {width} ? {1} << {2:u32} : 0",
    rf"shr\.{_INT}": "(__int128){1} >> op_min({2:u32}, {width})",
    r"shf\.l\.wrap\.b32": "JOIN({1}, {2}) << ({3} & 31) >> 32",
    r"shf\.r\.wrap\.b32": "JOIN({1}, {2}) >> ({3} & 31)",
    r"popc\.b(32|64)": "__builtin_popcountll({1})",
    r"clz\.b32": "{1} ? __builtin_clz({1}) : 32",
    r"bfind\.u32": "{1} ? 31 - __builtin_clz({1}) : -1",
    r"bmsk\.clamp\.b32": "MASK({2}) << op_min({1}, 32)",
    r"bfe\.u(32|64)": "(__int128){1} >> op_min({2:u8}, 64) & MASK({3:u8})",
    r"bfe\.s32": "signed_field({1}, {2}, {3})",
    r"bfi\.b32": "{2} ^ (({2} ^ (u64){1} << op_min({3:u8}, 32)) & MASK({4:u8}) << op_min({3:u8}, 32))",
    r"prmt\.b32": "permute(JOIN({1}, {2}), {3})",
    r"lop3\.b32": "look_up_bits({1}, {2}, {3}, {4})",
    r"dp4a\.u32\.u32": "dot_bytes({1}, {2}) + {3}",
    r"(?P<op>add|sub|mul|div)(\.rn)?\.f32": "float_bits(op_{op}({1}, {2}))",
    r"(?P<op>min|max)\.f32": "float_bits(op_f{op}({1}, {2}))",
    r"cvt\.rmi\.f32\.f32": "float_bits(floorf({1}))",
    r"abs\.f32": "{1:u32} & 0x7FFFFFFF",
    r"neg\.f32": "{1:u32} ^ 0x80000000",
    r"fma\.rn\.f32": "float_bits(fmaf({1}, {2}, {3}))",
    r"fma\.rn\.sat\.f32": "float_bits(op_fmin(op_fmax(fmaf({1}, {2}, {3}), 0), 1))",
    r"mul(\.rn)?\.sat\.f32": "float_bits(op_fmin(op_fmax({1} * {2}, 0), 1))",
    r"fma\.rm\.f32": "float_bits(fma_down({1}, {2}, {3}))",
    r"(?P<op>ex2|rcp|sqrt)\.approx\.ftz\.f32": "float_bits(flush(op_{op}(flush({1}))))",
    rf"(?P<op>add|sub|mul)(\.rn)?\.{_HALF}x2": "PAIRWISE(op_{op}, {half}, {1}, {2})",
    rf"(?P<op>min|max)\.{_HALF}x2": "PAIRWISE(op_f{op}, {half}, {1}, {2})",
    rf"max\.xorsign\.abs\.{_HALF}x2": (
        "PAIRWISE(op_fmax, {half}, {1} & 0x7FFF7FFF, {2} & 0x7FFF7FFF) | (({1} ^ {2}) & 0x80008000)"
    ),
    rf"cvt\.(?P<target>[us]\d+)\.{_INT}": "({target}){1}",
    rf"cvt\.rn\.f32\.{_INT}": "float_bits({1})",
    r"cvt\.rzi\.s32\.f32": "isnan({1}) ? 0 : (s32)fmin(fmax({1}, INT32_MIN), INT32_MAX)",
    rf"cvt\.f32\.{_HALF}": "float_bits(widen({half}, {1}))",
    rf"cvt\.rn\.{_HALF}\.f32": "narrow({half}, {1})",
    rf"cvt\.rn\.{_HALF}x2\.f32": "PAIR({half}, {2}, {1})",
    r"cvt\.rn\.satfinite\.f16x2\.f32": "PAIR(f16, within_f16({2}), within_f16({1}))",
    r"cvt\.rn\.f16x2\.e4m3x2": "PAIR(f16, widen(e4m3, {1}), widen(e4m3, {1} >> 8))",
    r"mapa\.shared::cluster\.u32": "{1} % BLOCK_WINDOW + {2} * BLOCK_WINDOW",
}

# These can wait or fault, and give an array with an item for each register of operand 0.
READS = {
    rf"ld{_ACCESS}\.s\d+": "({type} *)in_{space}({1}, {count} * sizeof({type}))",
    rf"ld{_ACCESS}\.[ubf](?P<width>\d+)": "(u{width} *)in_{space}({1}, {count} * {width} / 8)",
    r"ld\.shared::cluster(\.v[24])?\.b32": "(u32 *)in_cluster({1}, {count} * 4)",
    rf"ldmatrix{_MATRICES}\.shared\.b16": "load_matrices({1}, {count}, false)",
    rf"ldmatrix{_MATRICES}\.trans\.shared\.b16": "load_matrices({1}, {count}, true)",
    r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32": "shuffle(shuffle_{mode}, {1}, {2}, {3}, {4})",
    r"vote\.sync\.ballot\.b32": "ONE(ballot({1:pred}, {2}))",
    r"vote\.sync\.any\.pred": "ONE(ballot({1}, {2:u32}) != 0)",
    r"vote\.sync\.all\.pred": "ONE(ballot(!{1}, {2:u32}) == 0)",
    r"redux\.sync\.(?P<op>add|min|max|and|or|xor)\.[usb]32": "ONE(REDUCE_WARP(op_{op}, {type}, {1}, {2}))",
    r"elect\.sync": "(sync_warp({1}), (u32[]){{0, self->laneid == 0}})",
    r"bar\.red\.or\.pred": {3: "ONE(sync_block({1:u32}, 0, {2}) > 0)", 4: "ONE(sync_block({1:u32}, {2:u32}, {3}) > 0)"},
    r"bar\.red\.and\.pred": {3: "ONE(!sync_block({1:u32}, 0, !{2}))", 4: "ONE(!sync_block({1:u32}, {2:u32}, !{3}))"},
    r"bar\.red\.popc\.u32": {3: "ONE(sync_block({1}, 0, {2:pred}))", 4: "ONE(sync_block({1}, {2}, {3:pred}))"},
    rf"mbarrier\.try_wait\.parity{_MBARRIER}": "ONE(try_mbarrier({1}, {2}))",
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(?P<kind>b?f16)\.(?P=kind)\.f32": (
        "multiply_warp({kind}, {1:u32[]}, {2:u32[]}, {3:u32[]})"
    ),
    rf"{_WGMMA}k32\.s32\.s8\.s8": _PRODUCT.replace("{kind}", "int8") % ("{1:u32[]}", "false"),
    rf"{_WGMMA}k32\.f32\.(?P<kind>e4m3)\.e4m3": f"({_UNSCALED}, {_PRODUCT})" % ("{1:u32[]}", "false"),
    rf"{_WGMMA}k16\.f32\.(?P<kind>b?f16)\.(?P=kind)": {
        7: f"({_UNSCALED}, {_PRODUCT})" % ("{1:u32[]}", "{6:u32}"),
        8: f"({_UNSCALED}, {_PRODUCT})" % ("shared_fragment({1:u64}, {6:u32})", "{7:u32}"),
    },
}

# These write no register.
EFFECTS = {
    r"bra(\.uni)?": "count_branch(); goto {0:label}",
    r"ret|exit": "return",
    rf"st{_ACCESS}\.[usbf](?P<width>\d+)": "STORE(in_{space}, {0}, {1:u{width}[]})",
    rf"stmatrix{_MATRICES}\.trans\.shared\.b16": "store_matrices({0}, {count}, {1:u32[]}, true)",
    rf"stmatrix{_MATRICES}\.shared\.b16": "store_matrices({0}, {count}, {1:u32[]}, false)",
    r"red\.(?P<space>shared|global)\.(?P<op>add|min|max|and|or|xor)\.[usb]32": (
        "{type} *word = in_{space}({0}, 4); *word = op_{op}(*word, {1})"
    ),
    r"bar\.warp\.sync": "sync_warp({0})",
    r"bar(rier)?\.sync": {1: "sync_block({0}, 0, false)", 2: "sync_block({0}, {1}, false)"},
    r"bar(rier)?\.arrive": "arrive_in_block({0}, {1}, false)",
    r"barrier\.cluster\.arrive(\.relaxed|\.release)?": "arrive_in_cluster()",
    r"barrier\.cluster\.wait(\.acquire)?": "await_cluster()",
    rf"mbarrier\.init{_MBARRIER}": "init_mbarrier({0}, {1})",
    rf"mbarrier\.arrive{_MBARRIER}": {2: "arrive_at_mbarrier({1}, 0)"},
    rf"mbarrier\.arrive\.expect_tx{_MBARRIER}": "arrive_at_mbarrier({1}, {2})",
    r"cp\.async\.bulk\.shared::cluster\.global\.mbarrier::complete_tx::bytes(\.L2::cache_hint)?": (
        "start_bulk_copy({0}, {1}, {2}, {3})"
    ),
    r"cp\.async\.bulk\.tensor\.4d\.shared::cta\.global\.tile\.mbarrier::complete_tx::bytes\.L2::cache_hint": (
        "start_box_copy({0}, {1}, {2})"
    ),
    r"cp\.async\.bulk\.prefetch\.L2\.global": "in_global_vectors({0}, {1})",
    r"cp\.async\.c[ag]\.shared\.global": {3: "start_own_copy({0}, {1}, {2}, false)"},
    r"cp\.async\.cg\.shared\.global\.L2::cache_hint\.L2::128B": {5: "start_own_copy({0}, {1}, {2}, {3:pred})"},
    rf"cp\.async\.mbarrier\.arrive{_MBARRIER}": "count_own_copies({0})",
    r"cp\.async\.wait_all": "finish_own_copies()",
    r"(wgmma\.(fence|commit_group|wait_group)|setmaxnreg\.(inc|dec))\.sync\.aligned(\.u32)?": "sync_warp(ALL_LANES)",
    r"(fence|griddepcontrol)\..*": "",
}
