"""Makes mlagents-envs importable on protobuf 4 and later.

Its generated modules build descriptors with an API that protobuf 4 removed. Each module also
contains its schema as one serialised literal, from which current protobuf can build them.
"""

import ast
import importlib
from importlib.machinery import SourceFileLoader
from types import ModuleType


class SchemaLoader(SourceFileLoader):
    """Builds a generated module from its serialised schema, without executing its code."""

    def exec_module(self, module: ModuleType) -> None:
        from google.protobuf import descriptor_pb2, descriptor_pool
        from google.protobuf.internal import builder

        schema = next(
            ast.literal_eval(node.value.args[0]).encode("latin1")
            for node in ast.walk(ast.parse(self.get_data(self.path)))
            if isinstance(node, ast.keyword)
            and node.arg == "serialized_pb"
            and isinstance(node.value, ast.Call)
        )
        for dependency in descriptor_pb2.FileDescriptorProto.FromString(schema).dependency:
            importlib.import_module(dependency.replace("/", ".").replace(".proto", "_pb2"))
        descriptor = descriptor_pool.Default().AddSerializedFile(schema)
        vars(module)["DESCRIPTOR"] = descriptor
        builder.BuildMessageAndEnumDescriptors(descriptor, vars(module))
        builder.BuildTopDescriptorsAndMessages(descriptor, module.__name__, vars(module))


def needs_schema_loader(name: str) -> bool:
    """Return whether `name` is a generated module that the installed protobuf cannot execute."""
    if not (name.startswith("mlagents_envs.communicator_objects.") and name.endswith("_pb2")):
        return False
    import google.protobuf

    return not google.protobuf.__version__.startswith("3.")
