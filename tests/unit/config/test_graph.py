from monai.bundle import ConfigParser

from monai_apps.config.graph import ConfigGraph


def find_overrides(default_config, overrides):
    default_graph = ConfigGraph(parser := ConfigParser(default_config))
    parser.update(overrides)
    graph = ConfigGraph(parser)
    return graph.find_overrides(default_graph, graph.find_dependencies(["trainer"]), ignored_keys=())


def create_config(class_name, transform_count):
    return {
        "trainer": {"_target_": "Trainer", "loss": "@loss", "transforms": "@transforms"},
        "loss": {"_target_": f"monai_apps.{class_name}", class_name: 1, "weight": 1},
        "transforms": [{"_target_": f"monai_apps.{class_name}d"}] * transform_count,
        "unused": 1,
    }


def test_find_overrides_ignores_defaults_and_unreferenced_entries():
    assert find_overrides(create_config("Old", 1), {"loss#weight": 1, "unused": 2}) == {}


def test_find_overrides_is_independent_of_default_class_names_and_list_lengths():
    results = []
    for config in (create_config("Old", 1), create_config("New", 3)):
        transforms = [*config["transforms"], {"_target_": "Flipd"}]
        results.append(find_overrides(config, {"loss#weight": 2, "transforms": transforms}))
    assert results == [{"+transforms#0#_target_": "Flipd", "loss#weight": "2"}] * 2


def test_find_overrides_records_replaced_component_without_package_class_name():
    overrides = {"loss": {"_target_": "monai_apps.Other", "weight": 1}}
    assert find_overrides(create_config("Old", 1), overrides) == {
        "loss#_target_": "built-in",
        "loss#weight": "1",
    }


def test_find_overrides_records_emptied_list():
    assert find_overrides(create_config("Old", 1), {"transforms": []}) == {"transforms": "empty"}
