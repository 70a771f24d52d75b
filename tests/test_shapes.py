"""Caches, branches and tensors that depend on the input's shape leave a model one graph."""

import copy
import functools
import math
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sparsify
from sparsify.runtime.memo import recall
from sparsify.storage import container
from tests.helpers import assert_same, compile_checked, module_of, only_kernels, python_parts

SIZES = [(2, 6, 8), (2, 6, 8), (1, 6, 5), (3, 4, 8), (2, 6, 8), (2, 8, 6), (1, 6, 5)]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def images(batch=2, height=6, width=8):
    return torch.randn(batch, 4, height, width)


def around_a_layer(forward, **attributes):
    return module_of(forward, layer=nn.Conv2d(4, 4, 3, padding=1), **copy.deepcopy(attributes))


def compiled(model):
    return compile_checked(model, images(), kernels=["dense"])


def grid(height, width):
    return torch.arange(height)[:, None] * 0.5 + torch.arange(width).sin()


def by_last_shape(self, x):
    y = self.layer(x)
    if self.key != y.shape:
        self.table, self.key = grid(*y.shape[2:]), y.shape
    return y + self.table


def by_the_tables_own_shape(self, x):
    if self.table is None or self.table.shape != x.shape[2:]:
        self.table = grid(*x.shape[2:]).to(x)
    return self.layer(x) + self.table


def in_a_list(self, x):
    levels = [self.layer(x), F.max_pool2d(x, 2)]
    for index, level in enumerate(levels):
        if self.tables[index].shape[2:] != level.shape[2:]:
            self.tables[index] = grid(*level.shape[2:])[None, None]
    return [level + table for level, table in zip(levels, self.tables, strict=True)]


def in_a_dict(self, x):
    key = tuple(x.shape[2:])
    if key not in self.memory:
        self.memory[key] = grid(*key)
    return self.layer(x) * self.memory[key]


def by_asking_forgiveness(self, x):
    try:
        table = self.memory[x.size(2), x.size(3)]
    except KeyError:
        table = self.memory[x.size(2), x.size(3)] = grid(x.size(2), x.size(3))
    return self.layer(x) * table


def by_each_size(self, x):
    _, _, height, width = x.shape
    if height != self.height or width != self.width:
        self.height, self.width = height, width
        self.table = F.interpolate(self.learnt, (height, width), mode="bicubic")
    return self.layer(x + self.table)


@functools.lru_cache(maxsize=2)
def cached_grid(height, *, width):
    return grid(height, width), 1 / width


def through_a_cached_function(self, x):
    table, scale = cached_grid(x.shape[2], width=x.shape[3])
    return self.layer(x) * scale + table


def by_converted_sizes(self, x):
    size = int(x.shape[2]), int(math.sqrt(x.shape[3] ** 2))
    if self.key != size and isinstance(size[0], int) and type(self.height) is int:
        self.key, self.table = size, grid(*size) / float(size[0])
    return self.layer(x) + self.table


def returns_its_table(self, x):
    return self.layer(x), grid(*x.shape[2:])


def fills_a_mask(self, x):
    y = self.layer(x)
    mask = y.new_zeros(y.shape[2:])
    mask[1:, :-2] = 1
    return y * mask.cumsum(0)


def adds_to_its_table(self, x):
    table = grid(*x.shape[2:]).expand_as(x).clone()
    table += self.layer(x)
    return table


STATE = {
    "key": None,
    "table": None,
    "tables": [torch.empty(0)] * 2,
    "memory": {},
    "height": 0,
    "width": 0,
    "learnt": torch.rand(1, 4, 3, 3),
}
CACHES = [
    *(by_last_shape, by_the_tables_own_shape, in_a_list),
    *(
        in_a_dict,
        by_asking_forgiveness,
        by_each_size,
        through_a_cached_function,
        by_converted_sizes,
    ),
]


@pytest.mark.parametrize(
    ("forward", "is_warm"),
    [(forward, is_warm) for forward in CACHES for is_warm in (False, True)]
    + [(returns_its_table, False), (fills_a_mask, False), (adds_to_its_table, False)],
)
def test_what_follows_from_sizes_is_right_at_every_size(forward, is_warm, tmp_path):
    model = around_a_layer(forward, **STATE)
    if is_warm and forward is not in_a_list:  # and behind another cache
        model = nn.Sequential(around_a_layer(forward, **STATE), model).eval()
    if is_warm:
        model(images())
    fast = compiled(model)
    if forward is in_a_dict and sys.version_info >= (3, 14):
        assert python_parts(fast)
        return assert_same(fast(x := images(*SIZES[-1])), model(x))
    assert not python_parts(fast)
    sparsify.save(fast, tmp_path / "model")
    sides = fast, sparsify.load(tmp_path / "model"), sparsify.load(tmp_path / "model", model=model)
    with only_kernels():
        for x in (images(*size) for size in SIZES):
            for side in sides:
                assert_same(result := side(x), model(x))
                result[-1].zero_()  # a caller's to change


def test_a_key_that_a_fixed_table_may_also_hold_is_looked_up_there():
    def forward(self, x):
        key = tuple(x.shape[2:])
        if (table := self.memory.get(key)) is None:
            table = self.memory[key] = grid(*key)
        return self.layer(x) * table * {(5, 3): 2.0}.get(key, 1.0)

    model = around_a_layer(forward, memory={})
    fast, x = compiled(model), torch.randn(2, 4, 5, 3)
    assert_same(fast(x), model(x))


def keyed_by_height_alone(self, x):
    if self.height != x.shape[2]:
        self.height, self.table = x.shape[2], torch.ones(x.shape[2], 1).cumsum(0) / x.shape[3]
    return self.layer(x) * self.table


def keeps_its_first_table(self, x):
    if self.table is None:
        self.table = torch.full((1,), x.shape[3]) * 0.5
    return self.layer(x) * self.table


def counts_its_misses(self, x):
    if self.key != x.shape:
        self.key, self.height = x.shape, self.height + 1
    return self.layer(x) * self.height


def grows_its_table(self, x):
    if self.width < x.shape[3]:
        self.width, self.table = x.shape[3], torch.linspace(0, 1, x.shape[3])
    return self.layer(x) + self.table[: x.shape[3]]


def keeps_values_by_size(self, x):
    if self.key != x.shape:
        self.key, self.table = x.shape, x.mean(0)
    return self.layer(x) - self.table


def uses_its_last_size(self, x):
    y = self.layer(x) * self.width
    self.width = x.shape[3]
    return y


def looks_up_a_fixed_table(self, x):
    self.key = None
    return self.layer(x) * {5: 2.0}.get(x.shape[3], 1.0)


@pytest.mark.filterwarnings("ignore:this call ran the source")
@pytest.mark.parametrize(
    "forward",
    [
        *(keyed_by_height_alone, keeps_its_first_table, counts_its_misses, grows_its_table),
        *(keeps_values_by_size, uses_its_last_size, looks_up_a_fixed_table),
    ],
)
def test_state_that_only_looks_like_a_cache_has_the_sources_history(forward):
    model = around_a_layer(forward, **STATE)
    fast = compiled(model)
    for x in (images(*size) for size in [(1, 6, 5), *SIZES]):
        assert_same(fast(x), model(x))


def test_a_cache_shows_on_the_compiled_model_and_an_edit_of_it_takes_effect():
    model = around_a_layer(by_last_shape, **STATE)
    fast, x = compiled(model), images(1, 6, 5)
    fast(x), model(x)
    assert fast.key == model.key and torch.equal(fast.table, model.table)
    fast.table.mul_(2), model.table.mul_(2)
    with pytest.warns(sparsify.SparsifyWarning, match="table holds what was cached for another"):
        assert_same(fast(x), model(x))
    with only_kernels():
        assert_same(fast(y := images()), model(y))


@pytest.mark.parametrize("name", ["layer", "_modules"])
def test_a_file_cannot_pass_off_children_as_a_cache(name, tmp_path):
    model, path, x = around_a_layer(by_last_shape, **STATE), tmp_path / "model", images()
    sparsify.save(compiled(model), path)
    document, tensors = container.read(path)
    cache = next(node for node in document["parts"][0]["nodes"] if node["op"] == "cache")
    cache["places"][0][3] = {"value": name}
    container.write(path, document, tensors)
    with pytest.warns(sparsify.SparsifyWarning, match=f"{name} is no longer a cache"):
        assert_same(sparsify.load(path, model=model)(x), model(x))


class Ramped(nn.Conv2d):
    @functools.cache  # noqa: B019
    def ramp(self, width):
        return torch.linspace(0, 1, width)

    def forward(self, x):
        return super().forward(x) + self.ramp(x.shape[3])


def test_an_edit_of_what_a_function_has_cached_takes_effect():
    model, x = nn.Sequential(Ramped(4, 4, 1)).eval(), images(1, 6, 5)
    fast = compiled(model)
    table = fast[0].ramp(5)
    with only_kernels():
        assert_same([fast(x), fast(x)], [model(x), model(x)])
    table.data.neg_(), model[0].ramp(5).neg_()
    with pytest.warns(sparsify.SparsifyWarning, match=r"Ramped.ramp\(\) holds"):
        assert_same(fast(x), model(x))


def pads_to_even(self, x):
    if x.shape[3] % 2:
        x = F.pad(x, (0, 1))
    return self.layer(x)


def test_a_branch_on_a_shape_is_guarded():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), around_a_layer(pads_to_even)).eval()
    fast, even, odd = compiled(model), images(3, 5, 4), images(2, 6, 5)
    assert not python_parts(fast)
    with only_kernels():
        assert_same(fast(even), model(even))
    with pytest.warns(sparsify.SparsifyWarning, match="another path.*every_branch=True"):
        assert_same(fast(odd), model(odd))


def test_every_branch_can_run_kernels_and_caches_are_still_traced():
    def forward(self, x):
        return self.inner(F.pad(x, (0, 1)) if x.shape[3] % 2 else x)

    stages = [module_of(forward, inner=around_a_layer(by_last_shape, **STATE)) for _ in range(2)]
    model = nn.Sequential(*stages).eval()
    fast = compile_checked(model, images(), kernels=["dense"], every_branch=True)
    assert list(python_parts(fast)) == list(python_parts(sparsify.refit(copy.copy(fast))))
    assert list(python_parts(fast)) == ["0", "1"]
    with only_kernels():
        for x in (images(*size) for size in SIZES):
            assert_same(fast(x), model(x))


def test_a_size_that_follows_from_many_operations_is_found_without_running_them():
    def forward(self, x):
        y = self.layer(x[:1] + x)
        y = torch.cat([F.max_pool2d(y, 2), F.interpolate(y, scale_factor=0.5)], 3)
        y = torch.cat([y * y.mean((2, 3), keepdim=True), y[:1]]).mean(1).sum(0)
        y = (y.t() @ y)[x[0, 0, 0, :1].expand(y.shape[1]) > -9]  # only values tell this shape
        return y + grid(*y.shape), grid(x.shape[0], x.shape[3]) * x[:, 0, 0]

    model = around_a_layer(forward)
    fast = compiled(model)
    assert sum(node.target is recall for node in fast.graph.nodes) == 2
    with only_kernels():
        for x in (images(*size) for size in SIZES):
            assert_same(fast(x), model(x))


VIEWS_AND_WRITES = [
    lambda a, b: a + b,
    lambda a, b: a.t().t(),
    lambda a, b: torch.as_tensor(a),
    lambda a, b: torch.broadcast_tensors(a, b)[1][:],
    lambda a, b: a.add_(b * 2),
    lambda a, b: (a[1:, :2].fill_(3), b + 1)[1],
    lambda a, b: torch.add(a, 1, out=b),
]


def random_steps(self, x):
    y = self.layer(x)
    tables = [grid(*y.shape[2:]), y.new_ones(y.shape[2:]), y[0, 0] + 1]
    for step, first, second in self.steps:
        tables.append(step(tables[first], tables[second]))
        y = y + tables[second]
    return y, tables[-1][:], tables[-2][:]


@pytest.mark.parametrize("seed", range(8))
def test_views_and_writes_of_tensors_from_sizes_keep_their_meaning(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(VIEWS_AND_WRITES), *draw.sample(range(3 + n), 2)) for n in range(4)]
    model = around_a_layer(random_steps, steps=steps)
    fast = compiled(model)
    assert not python_parts(fast)
    for x in (images(*size) for size in SIZES[:3]):
        ours, theirs = fast(x), model(x)
        ours[1].add_(1), theirs[1].add_(1)
        assert_same(ours, theirs)


def test_two_results_that_share_a_table_still_do():
    def forward(self, x):
        table = grid(*x.shape[2:])
        return self.layer(x), torch.as_tensor(table), table[1:]

    _, whole, part = compiled(around_a_layer(forward))(images())
    whole.zero_()
    assert not part.any()
