"""ML-Agents' message schema, with packed float fields retyped as bytes.

A packed field has the wire type of `bytes`, so retyping does not change the serialised message.
NumPy can then read and write the floats without creating a Python object for each.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from mlagents_envs.communicator_objects import (
    agent_info_action_pair_pb2,
    demonstration_meta_pb2,
    unity_message_pb2,
)

SERVICE_NAME = "communicator_objects.UnityToExternalProto"
METHOD_NAME = "Exchange"
COMMUNICATION_VERSION = "1.5.0"
STATUS_OK = 200
STATUS_QUIT = 400

_PACKED_FLOAT_FIELDS = {("FloatData", "data"), ("AgentActionProto", "continuous_actions")}


def _retype_packed_floats(messages: Any) -> None:
    for message in messages:
        _retype_packed_floats(message.nested_type)
        for field in message.field:
            if (message.name, field.name) in _PACKED_FLOAT_FIELDS:
                field.type, field.label = field.TYPE_BYTES, field.LABEL_OPTIONAL


def _collect_files(descriptors: Any) -> dict[str, Any]:
    """Return the retyped files of `descriptors` and all their imports, dependencies first."""
    files: dict[str, Any] = {}
    for descriptor in descriptors:
        file = descriptor_pb2.FileDescriptorProto.FromString(descriptor.serialized_pb)
        _retype_packed_floats(file.message_type)
        files |= _collect_files(descriptor.dependencies) | {file.name: file}
    return files


def _build_message_classes(*names: str) -> list[Any]:
    pool = descriptor_pool.DescriptorPool()
    modules = (unity_message_pb2, agent_info_action_pair_pb2, demonstration_meta_pb2)
    for file in _collect_files(module.DESCRIPTOR for module in modules).values():
        pool.Add(file)
    # mlagents-envs 1.1.0 pins protobuf below 3.21, which has only GetPrototype.
    get_class = getattr(message_factory, "GetMessageClass", None)
    get_class = get_class or message_factory.MessageFactory(pool).GetPrototype
    full_names = (f"communicator_objects.{name}Proto" for name in names)
    return [get_class(pool.FindMessageTypeByName(name)) for name in full_names]


UnityMessage, BrainParameters, DemoMetadata, DemoRecord, Observation = _build_message_classes(
    "UnityMessage", "BrainParameters", "DemonstrationMeta", "AgentInfoActionPair", "Observation"
)
