"""What `patch` assumes of the tables inside an `nn.Module`."""

from types import SimpleNamespace

import torch
from torch import nn

from swiglu.torch_internals import module_tables


def test_submodules_are_the_children_as_they_are_now_under_all_their_names():
    module = nn.Module()
    module.first = module.again = nn.ReLU()
    assert module_tables.submodules(module) == {"first": module.first, "again": module.first}
    del module.again
    assert list(module_tables.submodules(module)) == ["first"]


def test_submodules_have_a_public_fallback():
    module = nn.Sequential(nn.ReLU())
    assert module_tables.submodules(SimpleNamespace(named_children=module.named_children)) == {"0": module[0]}


def test_a_module_owns_its_attributes_of_every_kind_and_a_wrapper_does_not():
    module = nn.BatchNorm1d(2)
    module.child = nn.ReLU()
    wrapper = torch.compile(module, backend="eager")
    for name in ("weight", "running_mean", "eps", "child"):
        assert module_tables.owns(module, name)
        assert hasattr(wrapper, name) and not module_tables.owns(wrapper, name)


def test_a_hook_is_found_in_its_table_and_can_be_removed_there():
    module, calls = nn.Linear(1, 1), []
    hooks = [lambda *args: calls.append("save"), lambda *args: calls.append("load")]
    module.register_state_dict_post_hook(hooks[0])
    module.register_load_state_dict_pre_hook(hooks[1])
    module.load_state_dict(module.state_dict())
    tables = module_tables.state_dict_hook_tables(module)
    assert [module_tables.registered_function(entry) for table in tables for entry in table.values()] == hooks
    for table in tables:
        table.clear()
    module.load_state_dict(module.state_dict())
    assert calls == ["save", "load"]
