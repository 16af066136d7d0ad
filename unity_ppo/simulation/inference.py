"""Runs inference with an ONNX model and no trainer, as Unity's ModelRunner does."""

from pathlib import Path

import numpy as np
import onnxruntime

from unity_ppo.simulation.academy import AgentInfoBatch
from unity_ppo.simulation.specs import BehaviorParameters


class ModelRunner:
    """Implements Unity's model contract independently of the trainer's code, to validate it."""

    def __init__(self, model_path: Path, is_barracuda: bool) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(model_path.read_bytes(), options)
        self._is_barracuda = is_barracuda
        self._input_shapes = {node.name: node.shape for node in self._session.get_inputs()}
        self._recurrent_states: dict[int, np.ndarray] = {}

    def decide_actions(self, behavior: BehaviorParameters, infos: AgentInfoBatch) -> None:
        """Run the model on the observations of `infos` and set the agents' actions."""
        agent_ids = infos.agent_ids.tolist()
        if infos.is_done:
            for agent_id in agent_ids:
                self._recurrent_states.pop(agent_id, None)
            return
        observations = map(self._convert_layout, infos.observations)
        inputs = {f"obs_{index}": values for index, values in enumerate(observations)}
        if behavior.branches:
            empty_mask = np.zeros(sum(behavior.branches), bool)
            masks = [empty_mask if mask is None else mask for mask in infos.action_masks]
            inputs["action_masks"] = ~np.array(masks, bool)
        if shape := self._input_shapes.get("recurrent_in"):
            initial_state = np.zeros(shape[1:])
            states = [self._recurrent_states.get(agent_id, initial_state) for agent_id in agent_ids]
            inputs["recurrent_in"] = np.array(states)
        output_names = [output.name for output in self._session.get_outputs()]
        feed = {name: np.ascontiguousarray(values, np.float32) for name, values in inputs.items()}
        outputs = dict(zip(output_names, self._session.run(output_names, feed), strict=True))
        next_states = outputs.get("recurrent_out", ())
        self._recurrent_states.update(zip(agent_ids, next_states, strict=False))
        empty_actions = np.zeros((len(agent_ids), 0), int)
        continuous_actions = outputs.get("continuous_actions", empty_actions)
        discrete_actions = outputs.get("discrete_actions", empty_actions)
        infos.set_actions(infos.indices, continuous_actions, discrete_actions)

    def _convert_layout(self, values: np.ndarray) -> np.ndarray:
        if values.ndim == 4:
            return values.transpose(0, 3, 1, 2)
        if values.ndim == 3 and self._is_barracuda:
            agent_count, entity_count, feature_count = values.shape
            return values.reshape(agent_count, feature_count, entity_count).transpose(0, 2, 1)
        return values
