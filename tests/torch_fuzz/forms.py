"""The statements that programs are made of. `generate.Blanks` fills each name in braces.

`x`, `f`, `i` and `b` are a tensor of any, float, integer or boolean type, and the first one named is the *subject*.
`s` is a tensor that the model holds. Most other blanks suit the subject: `y` and `z` broadcast to it, `same` has its
shape and type, `mask` its shape, `rows` its first axis, `d` and `e` are its axes, and `k`, `n`, `index` and `order` are
a position, the length, positions and a permutation along `d`.
"""

VIEWS = """
{x}.transpose({d}, {e})
{x}.movedim({d}, {e})
{x}.narrow({d}, {k}, 1)
{x}[{slices}]
{x}[{slices}]
{x}.select({d}, {k})
{x}.select({d}, {index}[0])
{x}[{i}.flatten()[0].long() % {x}.shape[0]]
{x}.unsqueeze({d})
{x}.squeeze()
{x}[None].expand(2, *{x}.shape)
{x}.flatten()
{x}.view(-1)
{x}.reshape({x}.shape[::-1])
{x}.contiguous()
{x}.diagonal({small}, {d}, {e})
{x}.unfold({d}, {count}, {count})
{x}.chunk(2, {d})[-1]
{x}.split({count}, {d})[0]
{x}.unbind({d})[{k}]
{x}.as_strided(({count}, 2), ({count}, {count}))
{x}.data
{x}.detach()
{x}.to({x}.dtype)
{i}.to(I8).view(U8)
F.dropout({f}, 0.5, training=False)
"""

VALUES = """
{x} + {y}
{x} - {y}
{x} * {y}
{x} * {number}
{number} - {x}
{f} / 2
torch.add({x}, {y}, alpha={small})
torch.addcmul({f}, {y}, {z})
torch.maximum({x}, {y})
torch.fmin({x}, {y})
{x} {compare} {y}
{x} {compare} {number}
torch.where({mask}, {x}, {y})
{x}.masked_fill({mask}, {number})
{x}.{unary}()
{f}.{unary}()
{x}.clamp({small}, 3)
{f}.isnan() | {f}.isinf()
{f}.nan_to_num(1.0, 2.0, -2.0)
{i} // ({i}.abs() % 3 + 1)
{i} % {count}
{i} {bitwise} 5
{b} {bitwise} {mask}
{x}.logical_not()
{x}.to({float_type}, copy=True)
{x}.to(BOOL)
{i}.to({integer_type})
{f}.nan_to_num(0, 0, 0).clamp(0, 100).to({integer_type})
{x}.{reduce}({d})
{x}.{reduce}({d}, keepdim=True)
{x}.sum()
{f}.nansum({d})
{x}.argmax({d})
{x}.cumsum({d})
{x}.cummax({d}).values
{x}.sort({d}, descending={flag}).values
{x}.argsort(dim={d}, stable=True)
{x}.topk(1, {d}).values
{f} @ {same}.transpose(-1, -2)
torch.cat([{x}, {same}], {d})
torch.stack([{x}, {same}], {d})
{x}.flip({d})
{x}.roll({small}, {d})
{x}.tril({small})
{x}.clone()
{x}.repeat_interleave(2, {d})
F.pad({x}, ({small}, 1), value={number})
F.max_pool1d({f}.reshape(1, -1), 2)
{x}.index_select({d}, {index})
{x}.gather({d}, {same}.argsort(dim={d}, stable=True))
torch.full_like({x}, {number})
{x} * {i}.flatten()[0].item()
"""

WRITES = """
{x}.add_({y})
{x}.sub_({y}, alpha=2)
{x}.mul_({y})
{x}.mul_({number})
{x} += {y}
{x}.data.add_(1)
{x}.copy_({y})
{x}.fill_({number})
{x}.zero_()
{x}.{unary}_()
{x}.clamp_({small}, 3)
{f}.nan_to_num_(1.0, 2.0, -2.0)
{x}.tril_()
{x}.cumsum_({d})
{x}.fill_diagonal_({number})
{x}.masked_fill_({mask}, {number})
{x}[{mask}] = {number}
{x}[{mask}] = {same}[{mask}] * 2
{x}[{rows}] += 1
{x}[{slices}] = {number}
{x}[{slices}] += 1
{x}[{slices}] = {same}[{slices}].clone()
{x}.transpose(0, {d})[{order}] = {same}.transpose(0, {d}).clone()
{x}.transpose(0, {d})[{index}[0]] = {number}
{x}.index_add_({d}, {order} // 2, {same}.clone())
{x}.index_copy_({d}, {order}, {same}.clone())
{x}.index_fill_({d}, {index}, {number})
{x}.scatter_({d}, {same}.argsort(dim={d}, stable=True), {same}.clone())
{x}.masked_scatter_({mask}, {same}.clone())
torch.add({same}, {y}, out={x})
torch._foreach_add_([{x}], 1)
{x}.unsqueeze_({d})
{x}.transpose_({d}, {e})
{x}.data = {same} * 2
{s} = {same}
{s} = {same}.clone()
{s} = {s}.roll(1) + {same}
{s}.copy_({y})
{s}.add_({y})
{s}[{slices}] = {same}[{slices}].clone()
"""

SELECTIONS = """
{x}[{mask}]
{x}[{mask}]
{x}[{rows}]
{x}[{rows}]
{x}.masked_select({mask})
({x} > {small}).nonzero()
torch.where({x} {compare} {small})[0]
{i}.unique()
{x}.unique_consecutive(return_counts=True)[1]
{x}.repeat_interleave({same}.argsort(dim={d}, stable=True).flatten() % 3)
{x}[: {mask}.sum()]
"""
"""Their shapes depend on data."""

CONTROL = """
cond({x}.sum() > 0, lambda t: t + 1, lambda t: t * {number}, ({x},))
while_loop(lambda n, t: n < ({x} > 0).sum() % 3, lambda n, t: (n + 1, t.roll(1) * {same}), (torch.tensor(0), {x}))[1]
scan(lambda total, row: (total + row, total * 2), {x}[0].clone(), {x})[{bit}]
torch.vmap(lambda t: t.flip(0) + t.sum(), in_dims={d})({x})
torch.func.grad(lambda t: (t * t * {same}).sum())({f})
"""

ROUNDED = """
{f}.to(F32).softmax({d})
{f}.to(F32).tanh()
{f}.to(F32).sigmoid()
{f}.to(F32).abs().sqrt()
{f}.to(F32).logsumexp({d})
{f}.to(F32) / 3
{f}.to(F32).mean({d})
F.interpolate(F.pad({f}.to(F32).reshape(1, 1, -1), (1, 0)), scale_factor=1.5)
"""
"""Their results are not exact, so they are only returned."""


def listed(forms):
    return forms.strip().splitlines()


STATEMENTS = [
    (3, ["{new} = " + form for form in listed(VIEWS)]),
    (4, ["{new} = " + form for form in listed(VALUES)]),
    (4, listed(WRITES)),
    (0.7, ["{new} = " + form for form in listed(SELECTIONS)]),
    (0.3, ["{new} = " + form for form in listed(CONTROL)]),
]
"""Each group, after its weight."""
