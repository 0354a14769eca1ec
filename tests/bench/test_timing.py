"""The timers, against a simulated GPU that runs its queue while the host goes on."""

import itertools
import types

import pytest
import torch

from swiglu.bench import timing


class SimulatedGpu:
    def __init__(self):
        self.now = self.busy_until = self.idle_until = 0.0
        self.log = []

    def launch(self, host_us, device_us):
        self.now += host_us
        if self.now > self.busy_until:
            self.idle_until = self.now
        self.busy_until = max(self.busy_until, self.now) + device_us

    def synchronize(self):
        self.now = max(self.now, self.busy_until)

    def contender(self, name, host_us, device_us):
        def call():
            self.log.append(name)
            self.launch(host_us, device_us)

        return call


@pytest.fixture
def gpu(monkeypatch):
    gpu = SimulatedGpu()

    class Event:
        def __init__(self, enable_timing):
            pass

        def record(self):
            gpu.launch(3, 0)
            self.at = gpu.busy_until

        def query(self):
            return self.at <= gpu.now

        def elapsed_time(self, end):
            return (end.at - self.at) / 1e3

    cuda = types.SimpleNamespace(
        Event=Event,
        synchronize=gpu.synchronize,
        _sleep=lambda cycles: gpu.launch(5, cycles / 2500),  # a faster clock than the timer assumes
        current_device=lambda: 0,
        get_device_properties=lambda _: types.SimpleNamespace(L2_cache_size=64),
    )
    buffer = types.SimpleNamespace(max=gpu.contender("flush", 10, 70))
    monkeypatch.setattr(timing, "torch", types.SimpleNamespace(cuda=cuda, int64=None, zeros=lambda *a, **k: buffer))
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: gpu.now / 1e6))
    return gpu


@pytest.mark.parametrize("host_us", [5, 80, 400, 20_000])
@pytest.mark.parametrize("device_us", [3, 200, 13_000])
def test_device_time_leaves_out_the_host(gpu, host_us, device_us):
    times = timing.device_times({"a": gpu.contender("a", host_us, device_us)})["a"]
    assert (times.p10, times.median, times.p90) == pytest.approx((device_us,) * 3)


def test_a_host_that_slows_down_gets_a_longer_sleep(gpu):
    def call():
        gpu.launch(10 if gpu.now < 1000 else 900, 7)

    assert timing.device_times({"a": call})["a"].p90 == pytest.approx(7)


def test_a_contender_that_synchronises_is_named(gpu):
    def call():
        gpu.synchronize()
        gpu.launch(30, 7)

    with pytest.warns(UserWarning, match="item waits for the GPU"):
        assert timing.device_times({"item": call})["item"].median == pytest.approx(37)


def test_short_calls_get_many_samples_and_long_ones_few(gpu):
    short, long = {"short": gpu.contender("s", 10, 10)}, {"long": gpu.contender("l", 500, 13_000)}
    assert timing.device_times(short)["short"].samples >= 100
    assert timing.device_times(long)["long"].samples == 10
    assert [times.samples for times in timing.device_times(short | long).values()] == [10, 10]  # rivals alike


def test_every_call_follows_a_flush_and_the_order_changes(gpu):
    timing.device_times({name: gpu.contender(name, 10, 9000) for name in "abcd"}, rounds=20)
    assert set(gpu.log[::2]) == {"flush"}
    timed = gpu.log[1::2][-80:]
    orders = {tuple(timed[i : i + 4]) for i in range(0, 80, 4)}
    assert len(orders) > 1
    assert all(sorted(order) == list("abcd") for order in orders)


def test_wall_time_is_the_longer_of_host_and_device(gpu):
    times = timing.wall_times({"host": gpu.contender("h", 40, 3), "device": gpu.contender("d", 10, 90)})
    assert times["host"].median == pytest.approx(40, rel=0.01)
    assert times["device"].median == pytest.approx(90, rel=0.01)


def test_sustained_time_is_the_device_time_at_the_power_limit(gpu):
    def throttled(device_us):
        """The GPU slows by a fifth once it has worked for 0.9 s without a rest."""
        return lambda: gpu.launch(300, device_us * (1.2 if gpu.busy_until - gpu.idle_until > 0.9e6 else 1))

    times = timing.sustained_times({"short": throttled(1500), "long": throttled(90_000)})
    assert (times["short"].p10, times["short"].p90) == pytest.approx((1800, 1800))
    assert (times["long"].p10, times["long"].p90) == pytest.approx((108_000, 108_000))


def test_a_sustained_loop_interleaves_its_contenders_and_keeps_to_its_time(gpu):
    contenders = {name: gpu.contender(name, 300, us) for name, us in zip("abc", (1000, 2000, 4000), strict=True)}
    times = timing.sustained_times(contenders, seconds=1, rounds=20, warm_up=0.5)
    assert [quantiles.samples for quantiles in times.values()] == [20] * 3
    assert len(list(itertools.groupby(gpu.log))) > 40
    assert gpu.now == pytest.approx(3.5e6, rel=0.1)


def test_a_sustained_loop_counts_a_host_that_cannot_keep_up(gpu):
    assert timing.sustained_times({"a": gpu.contender("a", 900, 100)})["a"].median == pytest.approx(900, rel=0.02)


def test_a_sustained_loop_without_contenders_ends(gpu):
    assert timing.sustained_times({}) == {}


def test_memory_leaves_out_the_inputs_the_output_and_the_gradients(monkeypatch):
    readings = iter([1000, 1000 + 8 + 300, 1000 + 8 + 16 + 500])
    monkeypatch.setattr(timing, "_requested", lambda statistic: next(readings))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    assert timing.step_memory(lambda: torch.ones(2), lambda y: (y, y)) == timing.Memory(300, 500, 524)


@pytest.mark.gpu
def test_memory_of_a_known_step():
    x = torch.randn(1 << 20, device="cuda", requires_grad=True)
    dy = torch.randn_like(x)
    memory = timing.step_memory(lambda: x.sin().sin(), lambda y: torch.autograd.grad(y, x, dy))
    assert memory.saved == x.nbytes
    assert memory.peak == memory.working + 2 * x.nbytes
