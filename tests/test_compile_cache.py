"""torch.compile's caches on disk serve only the build and the options that filled them."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import fresh_cache

import warpnorm
from warpnorm import _native
from warpnorm._torch_internals import inductor

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

THE_USER_S_OWN = {"unsafe_marked_cacheable_functions": {"their.function": "1"}}


@pytest.fixture
def is_served():
    """Whether the cache has the function, to a process that has compiled nothing yet."""

    def compile_anew(function, **settings):
        torch.compiler.reset()
        counters.clear()
        x = torch.randn(4, 8, requires_grad=True)
        torch.compile(function, **settings)(x).sum().backward()
        found = counters["aot_autograd"]
        assert found["autograd_cache_hit"] + found["autograd_cache_miss"] == 1
        return found["autograd_cache_hit"] == 1

    with fresh_cache(), config.patch(unsafe_marked_cacheable_functions={}):
        yield compile_anew


@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (lambda x: warpnorm.gelu(x), {}),
        (lambda x: torch.ops.warpnorm.gelu(x), {"options": THE_USER_S_OWN}),
        (lambda x: torch.nn.functional.gelu(x), {"backend": "warpnorm", "options": THE_USER_S_OWN}),
    ],
    ids=["function", "op", "backend"],
)
def test_another_build_is_not_served(is_served, monkeypatch, function, settings):
    assert [is_served(function, **settings) for _ in range(2)] == [False, True]
    monkeypatch.setattr(inductor, "fingerprint", lambda: "another build")
    assert not is_served(function, **settings)


def test_another_option_is_not_served(is_served):
    def function(x):
        return torch.nn.functional.gelu(x) @ x.T

    options = [{"inductor": True, "recompute": flag} for flag in (False, True, True)]
    served = [is_served(function, backend="warpnorm", options=each) for each in options]
    assert served == [False, False, True]


@pytest.mark.parametrize("file", ["lib/libwarpnorm.so", "_build.json", "nn/row_norms.py"])
def test_a_build_is_told_by_its_library_its_record_and_its_code(tmp_path, monkeypatch, file):
    assert (_native.PACKAGE / file).exists()
    monkeypatch.setattr(_native, "PACKAGE", tmp_path)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    found = set()
    for content in ("one", "two"):
        (tmp_path / file).write_text(content)
        found.add(_native.fingerprint.__wrapped__())
    assert len(found) == 2
