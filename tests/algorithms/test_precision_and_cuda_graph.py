"""Compares each accelerated code path with eager float32 execution, under the same seed."""

from logging.handlers import BufferingHandler

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.algorithms.helpers import (
    ALL_SENSORS_SPEC,
    CPU_CONFIG,
    HYBRID_SPEC,
    RECURRENT_NETWORK,
    SMALL_NETWORK,
    collect_rollouts,
    make_algorithm,
    make_regular_steps,
    needs_cuda,
)
from unity_ppo.algorithms import cuda_graph, rollout_dataset
from unity_ppo.algorithms.cuda_graph import CudaGraphStep, capture_cuda_graph
from unity_ppo.algorithms.device import DeviceConfig

GPU_DEVICE = torch.device("cuda")
SIGNAL = {"network_settings": {"hidden_units": 4, "num_layers": 1}}
IMITATION_WITH_MEMORY = {
    "network_settings": RECURRENT_NETWORK,
    "reward_signals": {
        "extrinsic": {},
        "curiosity": SIGNAL,
        "rnd": SIGNAL,
        "gail": SIGNAL | {"demo_path": "x", "use_vail": True},
    },
    "behavioral_cloning": {"demo_path": "x", "num_epoch": 2},
}


class FakeCudaGraph(TorchDispatchMode):
    """Emulates a CUDA graph on the CPU: replays the operators with the same memory and scalars."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.__name__.partition(".")[0]
        if name in ("_local_scalar_dense", "nonzero", "lift_fresh"):
            raise RuntimeError(f"{name} would synchronise with the GPU")
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def capture(self, function, device):
        with self:
            return self.replay, function()

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for operator, args, kwargs, recorded_result in self.calls:
            result = operator(*args, **kwargs)
            for static_output, output in zip(
                tree_leaves(recorded_result), tree_leaves(result), strict=True
            ):
                if static_output is not None and static_output.data_ptr() != output.data_ptr():
                    static_output.copy_(output)


def flatten_weights(algorithm):
    return torch.nn.utils.parameters_to_vector(algorithm.modules.parameters()).detach().cpu()


def run_updates(
    device_config, spec=HYBRID_SPEC, trainer_type="ppo", settings=None, **hyperparameters
):
    """Return the weight change after three updates, the last metrics, and any warnings."""
    overrides = {
        "network_settings": SMALL_NETWORK | {"normalize": True},
        "hyperparameters": {"batch_size": 32} | hyperparameters,
        "max_steps": 4,
        "trainer_type": trainer_type,
    }
    rollout_algorithm = make_algorithm(spec, **overrides)
    (demonstrations,) = collect_rollouts(rollout_algorithm, spec, make_regular_steps(10), seed=3)
    algorithm = make_algorithm(spec, device_config, demonstrations, **overrides | (settings or {}))
    initial_weights, handler = flatten_weights(algorithm), BufferingHandler(100)
    for step in range(3):
        (rollout,) = collect_rollouts(rollout_algorithm, spec, make_regular_steps(20), seed=step)
        torch.manual_seed(step)
        # Only reduced precision samples a probe batch, which would change the minibatch order.
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "randperm", torch.arange)
            patch.setattr(cuda_graph.logger, "handlers", [handler])
            metrics = algorithm.update(rollout, step)
    return (
        flatten_weights(algorithm) - initial_weights,
        metrics,
        [record.getMessage() for record in handler.buffer],
    )


def compute_relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("spec", [HYBRID_SPEC, ALL_SENSORS_SPEC])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shared_critic": True, "max_grad_norm": 0.1},
        {"trainer_type": "poca"},
        {"optimizer": "soap", "critic_learning_rate": 1e-3},
    ],
)
def test_replayed_step_uses_new_inputs_and_schedules(spec, options):
    graph = FakeCudaGraph()
    weight_delta, metrics, warnings = run_updates(
        DeviceConfig(CPU_CONFIG.device, torch.float32, 1, graph.capture), spec, **options
    )
    expected_delta, expected_metrics, _ = run_updates(CPU_CONFIG, spec, **options)
    assert warnings == []
    # Of 3 updates x 3 epochs x 2 minibatches, two are eager. Validation adds one replay.
    assert graph.replay_count == 17
    assert compute_relative_error(weight_delta, expected_delta) < 0.01
    assert metrics == pytest.approx(expected_metrics, rel=1e-3, abs=1e-5)


def record_output_sizes(capture):
    """Return a wrapper of `capture`, and the set to which it adds each graph's output size."""
    output_sizes = set()

    def capture_and_record(function, device):
        replay, result = capture(function, device)
        output_sizes.add(result.numel())
        return replay, result

    return capture_and_record, output_sizes


def capture_fake_graph(function, device):
    return FakeCudaGraph().capture(function, device)


@pytest.mark.parametrize(
    ("device", "capture"),
    [
        (CPU_CONFIG.device, capture_fake_graph),
        pytest.param(GPU_DEVICE, capture_cuda_graph, marks=needs_cuda),
    ],
)
def test_graphs_replay_the_lstm_reward_networks_and_cloning(monkeypatch, device, capture):
    # oneDNN's LSTM has different outputs without gradients, so `FakeCudaGraph` cannot replay it.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    capture_and_record, output_sizes = record_output_sizes(capture)
    options = {"settings": IMITATION_WITH_MEMORY, "num_epoch": 1}
    device_config = DeviceConfig(device, torch.float32, 1, capture_and_record)
    weight_delta, metrics, warnings = run_updates(device_config, **options)
    expected_delta, expected_metrics, _ = run_updates(
        DeviceConfig(device, torch.float32, 1), **options
    )
    assert warnings == []
    # RND and cloning return 1 metric, curiosity 2, GAIL 6, and PPO 4 and one for each signal.
    assert output_sizes == {1, 2, 6, 8}
    assert compute_relative_error(weight_delta, expected_delta) < 0.02
    assert metrics == pytest.approx(expected_metrics, rel=1e-2, abs=1e-4)


@pytest.mark.parametrize("network_settings", [SMALL_NETWORK, RECURRENT_NETWORK])
@pytest.mark.parametrize(
    ("device", "capture"),
    [
        (CPU_CONFIG.device, capture_fake_graph),
        pytest.param(GPU_DEVICE, capture_cuda_graph, marks=needs_cuda),
    ],
)
def test_graphs_replay_both_steps_of_sac(monkeypatch, device, capture, network_settings):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    capture_and_record, output_sizes = record_output_sizes(capture)
    options = {"trainer_type": "sac", "settings": {"network_settings": network_settings}}
    options |= {"steps_per_update": 0.3, "learning_rate_schedule": "linear", "tau": 0.3}
    results = [
        run_updates(DeviceConfig(device, torch.float32, 1, function), **options)
        for function in (capture_and_record, None)
    ]
    (weight_delta, metrics, warnings), (expected_delta, expected_metrics, _) = results
    # The step that also trains the policy has a fifth metric.
    assert (warnings, output_sizes) == ([], {4, 5})
    assert compute_relative_error(weight_delta, expected_delta) < 0.02
    assert metrics == pytest.approx(expected_metrics, rel=1e-2, abs=1e-4)


@needs_cuda
@pytest.mark.parametrize("trainer_type", ["ppo", "poca"])
def test_recurrent_update_on_the_gpu_matches_the_cpu(trainer_type):
    options = {"trainer_type": trainer_type, "settings": {"network_settings": RECURRENT_NETWORK}}
    device_config = DeviceConfig(GPU_DEVICE, torch.float32, 1, capture_cuda_graph)
    weight_delta, _, warnings = run_updates(device_config, **options)
    assert warnings == []
    assert compute_relative_error(weight_delta, run_updates(CPU_CONFIG, **options)[0]) < 0.05


def test_microbatches_of_images_accumulate_the_gradient_of_the_minibatch(monkeypatch):
    expected_delta, expected_metrics, _ = run_updates(CPU_CONFIG, ALL_SENSORS_SPEC, num_epoch=1)
    monkeypatch.setattr(rollout_dataset, "_IMAGE_CHUNK_ROW_COUNT", 25)
    weight_delta, metrics, _ = run_updates(CPU_CONFIG, ALL_SENSORS_SPEC, num_epoch=1)
    assert 0 < compute_relative_error(weight_delta, expected_delta) < 0.01
    assert metrics == pytest.approx(expected_metrics, rel=1e-3, abs=1e-5)


def test_least_recently_used_graph_is_discarded(monkeypatch):
    monkeypatch.setattr(cuda_graph, "_MAX_GRAPH_COUNT", 2)
    total, captured_sizes = torch.zeros(1), []

    def capture_and_record(function, device):
        replay, result = capture_fake_graph(function, device)
        captured_sizes.append(len(result))
        return replay, result

    def add_values(values):
        total.add_(values.sum())
        return 2 * values

    step, sizes = CudaGraphStep(add_values, [[total]], capture_and_record), [1, 2, 1, 3, 1, 2]
    for size in sizes:
        for _ in range(2):
            assert step(torch.ones(size)).tolist() == [2] * size
    assert captured_sizes == [1, 2, 3, 2]
    assert total.item() == 2 * sum(sizes)


def capture_with_error(function, device):
    function()
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_no_op(function, device):
    return lambda: None, function()


@pytest.mark.parametrize(
    ("capture", "expected_message"),
    [(capture_with_error, "not permitted"), (capture_no_op, "results differ")],
)
def test_invalid_graph_falls_back_to_eager_steps_without_side_effects(capture, expected_message):
    weight_delta, _, warnings = run_updates(
        DeviceConfig(CPU_CONFIG.device, torch.float32, 1, capture)
    )
    (warning,) = warnings
    assert expected_message in warning
    assert compute_relative_error(weight_delta, run_updates(CPU_CONFIG)[0]) < 1e-4


@needs_cuda
def test_the_gpu_is_usable_after_a_failed_capture():
    def capture_with_synchronization(function, device):
        return capture_cuda_graph(lambda: function() * torch.ones(1, device=device).item(), device)

    weight_delta, _, (warning,) = run_updates(
        DeviceConfig(GPU_DEVICE, torch.float32, 1, capture_with_synchronization)
    )
    assert "graph is not used" in warning
    assert compute_relative_error(weight_delta, run_updates(CPU_CONFIG)[0]) < 0.05
    assert torch.rand(100, device=GPU_DEVICE).std() > 0.1


@pytest.mark.parametrize("spec", [HYBRID_SPEC, ALL_SENSORS_SPEC])
@pytest.mark.parametrize(
    ("device_config", "tolerance"),
    [
        (DeviceConfig(CPU_CONFIG.device, torch.bfloat16, 1), 0.15),
        pytest.param(DeviceConfig(GPU_DEVICE, torch.float32, 1), 0.05, marks=needs_cuda),
        pytest.param(
            DeviceConfig(GPU_DEVICE, torch.float32, 1, capture_cuda_graph), 0.05, marks=needs_cuda
        ),
        pytest.param(
            DeviceConfig(GPU_DEVICE, torch.bfloat16, 1, capture_cuda_graph), 0.15, marks=needs_cuda
        ),
    ],
)
def test_accelerated_update_matches_the_eager_float32_update(spec, device_config, tolerance):
    weight_delta, metrics, warnings = run_updates(device_config, spec)
    assert warnings == []
    assert metrics.get("Policy/Reduced Precision", 0) == (device_config.dtype == torch.bfloat16)
    assert 0 < compute_relative_error(weight_delta, run_updates(CPU_CONFIG, spec)[0]) < tolerance


@pytest.mark.parametrize(
    ("offset", "normalize", "expected_dtype"),
    [(0, False, torch.bfloat16), (100, False, torch.float32), (100, True, torch.bfloat16)],
)
def test_precision_is_reduced_only_if_the_rounding_error_is_small(
    offset, normalize, expected_dtype
):
    device_config = DeviceConfig(CPU_CONFIG.device, torch.bfloat16, 1)
    algorithm = make_algorithm(
        HYBRID_SPEC, device_config, network_settings={"normalize": normalize}
    )
    (rollout,) = collect_rollouts(algorithm, HYBRID_SPEC, make_regular_steps(20))
    rollout.observations[0][:] = rollout.observations[0] / 4 + offset
    assert algorithm.process_rollout(rollout).dataset.dtype == expected_dtype


def test_network_input_sizes_are_rounded_for_any_rollout_length():
    """oneDNN caches a kernel for each input size, so memory use would grow during a long run."""
    signals = {"extrinsic": {}, "rnd": {"network_settings": SMALL_NETWORK}}
    algorithm = make_algorithm(
        HYBRID_SPEC, trainer_type="poca", network_settings=SMALL_NETWORK, reward_signals=signals
    )
    input_sizes = set()
    for layer in (
        algorithm.network.critic.observation_action_embedding,
        algorithm.modules["rnd"].target.layers,
    ):
        layer.register_forward_hook(lambda _, inputs, __: input_sizes.add(len(inputs[0])))
    for step_count in range(10, 20):
        (rollout,) = collect_rollouts(algorithm, HYBRID_SPEC, make_regular_steps(step_count))
        assert len(algorithm.process_rollout(rollout).proximal_log_probs) == len(rollout.reward)
    # 45 to 95 rows are rounded to 64 or 128, and each has two slots for teammates.
    assert input_sizes == {64, 128, 256}
