"""Reading YAML as people type it."""

from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from calibnet.errors import RigError


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, so that `00` stays a name and `1e-3` reaches the number parser."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, rule) for tag, rule in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen_keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen_keys:
                line = key.start_mark.line + 1
                raise RigError(f"line {line}: each key must be a plain name and appear only once")
            seen_keys.add(key.value)
        return node

    def construct_opencv_node(self, _tag_suffix: str, node: yaml.Node) -> Any:
        """Read `!!opencv-matrix`, `!!opencv-nd-matrix` and their like as plain collections."""
        if isinstance(node, yaml.MappingNode):
            return self.construct_yaml_map(node)
        return self.construct_yaml_seq(node)


_TextLoader.add_multi_constructor("tag:yaml.org,2002:opencv-", _TextLoader.construct_opencv_node)


def load_yaml(text: str) -> Any:
    try:
        # OpenCV's first line is not a valid directive.
        return yaml.load(text.replace("%YAML:1.0", "#", 1), _TextLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise RigError("not valid YAML: " + " ".join(str(error).split())[:300]) from error


def validate_document[Entry: BaseModel](document: Any, schema: type[Entry]) -> Entry:
    """Parse `document` into `schema`, or raise a one-line error."""
    try:
        return schema.model_validate(document)
    except ValidationError as error:
        problems = [
            f"{'.'.join(map(str, item['loc'])) or 'the file'}: "
            + ("should be a mapping of keys" if item["type"] == "model_type" else item["msg"])
            for item in error.errors(include_input=False)[:3]
        ]
        raise RigError("; ".join(problems)) from error
